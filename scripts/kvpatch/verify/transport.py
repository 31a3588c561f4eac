"""HTTP calls that end in time whatever the server does, and fail in one line."""

import ipaddress
import json
import math
import os
import re
import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests

from kvpatch.errors import KvpatchError, Unavailable, UsageError

KEY_VARIABLE = "VLLM_API_KEY"
_MAX_BYTES = 64 << 20
_NO_PROXIES = {"http": "", "https": "", "all": ""}
_MISREADINGS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)

T = TypeVar("T")


class Refused(Unavailable):
    """The server answered, with an error."""


@dataclass
class Body:
    content: bytearray = field(default_factory=bytearray)
    arrivals: list[tuple[int, float]] = field(default_factory=list)
    """Where each piece starts, and the seconds until it came."""

    def seconds_until(self, offset: int) -> float:
        return self.arrivals[bisect_right(self.arrivals, (offset, math.inf)) - 1][1]


def in_background(call: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread doesn't keep the program from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Transport:
    """`timeout` is for each call, and `time_limit` for all of them."""

    def __init__(self, url: str, timeout: float, time_limit: float) -> None:
        self._root = _root_of(url)
        self.name = re.sub(r"//[^/]*@", "//", self._root)  # Without a password.
        self._is_local = is_local(urlsplit(self._root).hostname or "")
        self._timeout = timeout
        self._deadline = time.monotonic() + time_limit
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{KEY_VARIABLE} is not one line of ASCII: mend it")

    def call(
        self,
        path: str,
        read: Callable[[Body], T],
        payload: Any = None,
        headers: dict[str, str] | None = None,
    ) -> T:
        """Return what `read` makes of a good response. A `payload` is posted."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise self._late()
        # A socket's timeout starts again with each byte, so it can't end a drip.
        future = in_background(lambda: read(self._fetch(path, payload, headers)))
        if not wait([future], min(self._timeout, left)).done:
            raise self._late()
        try:
            return future.result()
        except requests.RequestException as error:
            cause: BaseException = error
            while inner := cause.__cause__ or cause.__context__:
                cause = inner
            advice = "check the URL, and that vLLM is up"
            raise self.failure(f"can't be reached ({cause}): {advice}") from error
        except _MISREADINGS as error:
            problem = f"doesn't answer {path} as vLLM does: give vLLM's own URL"
            raise self.failure(problem) from error

    def _fetch(self, path: str, payload: Any, headers: dict[str, str] | None) -> Body:
        body, start = Body(), time.monotonic()
        with requests.request(
            "GET" if payload is None else "POST",
            self._root + path,
            json=payload,
            headers=headers,
            auth=self._sign if self._key else None,
            # A proxy would see the key, and reach a machine other than the one meant.
            proxies=dict(_NO_PROXIES) if self._is_local else None,
            timeout=2 * self._timeout,  # Only ends a thread that nobody waits for.
            stream=True,
            allow_redirects=False,
        ) as response:
            for piece in response.iter_content(1 << 16):
                body.arrivals.append((len(body.content), time.monotonic() - start))
                body.content += piece
                if len(body.content) > _MAX_BYTES:
                    raise ValueError("an endless response")
        if response.status_code != 200:
            raise self.refusal(response.status_code, bytes(body.content))
        return body

    def _sign(self, request: Any) -> Any:
        request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _late(self) -> KvpatchError:
        if time.monotonic() >= self._deadline:
            return self.failure("is too slow for the whole test: raise --time-limit")
        return self.failure(f"took over {self._timeout:g} s to answer: raise --timeout")

    def failure(self, problem: str) -> KvpatchError:
        return Unavailable(f"{self.name} {one_line(problem)}")

    def refusal(self, status: int, content: bytes) -> Refused:
        text = content.decode(errors="replace")
        with suppress(*_MISREADINGS):
            text = str(json.loads(text)["error"]["message"])
        advice = "look at its log"
        if status in (401, 403):
            advice = f"put its API key in {KEY_VARIABLE}"
        elif "logprobs" in text:
            advice = "serve with a larger --max-logprobs"
        elif status < 400 or status == 404:
            advice = "give the URL that has /v1/completions below it"
        said = one_line(text[:200])
        message = f"{self.name} answered {status} ({said}): {advice}"
        return Refused(message)


def one_line(text: str) -> str:
    return " ".join(text.split())


def _root_of(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/v1")
            return f"{parts.scheme}://{parts.netloc}{path}"
    raise UsageError("write the server's URL as http://HOST:PORT")


def is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
