"""The little of vLLM's HTTP API that `verify` uses."""

import json
import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import requests

from kvpatch.errors import Exit, KvpatchError
from kvpatch.verify.script import Reply, Tokens

KEY_VARIABLE = "VLLM_API_KEY"
TOP_LOGPROBS = 10
_IMPOSSIBLE = -9999.0  # vLLM's own stand-in for the logarithm of 0.
_COUNTERS = ("vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total")


class Refused(KvpatchError):
    """The server answered, with an error."""


class Client:
    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        self.root = _root_of(url)
        self.name = re.sub(r"//[^/]*@", "//", self.root)  # Without a password.
        self.timeout = timeout
        self.session = requests.Session()
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise KvpatchError(
                    Exit.USAGE, f"{KEY_VARIABLE} is not one line of ASCII: mend it"
                )
            self.session.headers["Authorization"] = f"Bearer {key}"
            self.session.auth = lambda request: request  # Or .netrc would replace it.
        with self._call("/v1/models") as response:
            lengths = {m["id"]: m.get("max_model_len") for m in response.json()["data"]}
            self.model: str = model or list(lengths)[0]
        if self.model not in lengths:
            raise KvpatchError(
                Exit.USAGE,
                f"{self.name} has no {model}: use --model {' or '.join(lengths)}",
            )
        # An adapter states none, and has that of its base model.
        stated = lengths[self.model] or max(filter(None, lengths.values()), default=0)
        self.max_length: float = stated or math.inf
        self._states_hits = False

    def cache_config(self) -> dict[str, str]:
        """Return the fields of the server's CacheConfig; none if it hides /metrics."""
        info = re.search(r"(?m)^vllm:cache_config_info\{(.*)\}", self._metrics())
        return dict(re.findall(r'(\w+)="([^"]*)"', info[1] if info else ""))

    def tokenize(self, text: str) -> Tokens:
        """Return the text's tokens; none if the server has no tokenizer."""
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        with suppress(Refused), self._call("/tokenize", body) as response:
            return [*map(int, response.json()["tokens"])]
        return []

    def complete(self, prompts: Sequence[Tokens], count: int, salt: str) -> list[Reply]:
        """Decode `count` tokens greedily. The prompts reach the engine together."""
        body = {
            "model": self.model,
            "prompt": prompts,
            "cache_salt": salt,
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": TOP_LOGPROBS,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        replies, hit = [Reply() for _ in prompts], None
        before = None if self._states_hits or prompts[1:] else self._counters()
        start = time.monotonic()
        with self._call("/v1/completions", body) as response:
            for line in response.iter_lines(chunk_size=None):
                if (seconds := time.monotonic() - start) > self.timeout:
                    raise requests.Timeout
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise self._refusal(500, line.removeprefix(b"data: "))
                details = (chunk.get("usage") or {}).get("prompt_tokens_details") or {}
                hit = details.get("cached_tokens", hit)
                for choice in chunk["choices"]:
                    _extend(replies[choice["index"]], choice, seconds)
        if not all(len(r.logprobs) == len(r.tokens) == count for r in replies):
            raise KvpatchError(
                Exit.ENVIRONMENT,
                f"{self.name} did not stream {count} token ids with their logprobs: "
                "give the URL of vLLM itself, and look at its log",
            )
        self._states_hits |= hit is not None
        if hit is None and before and (after := self._counters()):
            queries, hits = (b - a for a, b in zip(before, after, strict=True))
            if queries == len(prompts[0]):  # Nobody else's are among them.
                hit = hits
        replies[0].hit = hit
        return replies

    def _metrics(self) -> str:
        with suppress(Refused), self._call("/metrics") as response:
            return response.text
        return ""

    def _counters(self) -> list[int] | None:
        text = self._metrics()
        found = [re.findall(rf"(?m)^{name}\{{.*\}} (\S+)", text) for name in _COUNTERS]
        return [int(sum(map(float, its))) for its in found] if all(found) else None

    @contextmanager
    def _call(self, path: str, body: Any = None) -> Iterator[requests.Response]:
        """Yield a good response. Whatever goes wrong in reading it is one line."""
        start = time.monotonic()
        try:
            with self.session.request(
                "GET" if body is None else "POST",
                self.root + path,
                json=body,
                timeout=self.timeout,
                stream=True,
                allow_redirects=False,
            ) as response:
                if response.status_code != 200:
                    raise self._refusal(response.status_code, response.content)
                yield response
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise KvpatchError(
                Exit.ENVIRONMENT,
                f"{self.name}{path} doesn't answer as vLLM does: give vLLM's own URL",
            ) from error
        except requests.RequestException as error:
            cause: BaseException = error
            while inner := cause.__cause__ or cause.__context__:
                cause = inner
            problem = f"can't be reached ({cause}): check the URL, and that vLLM is up"
            if time.monotonic() - start >= self.timeout:
                problem = f"took over {self.timeout:g} s to answer: raise --timeout"
            raise KvpatchError(
                Exit.ENVIRONMENT, " ".join(f"{self.name} {problem}".split())
            ) from error

    def _refusal(self, status: int, content: bytes) -> Refused:
        text = content.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            text = str(json.loads(text)["error"]["message"])
        advice = "look at its log"
        if status in (401, 403):
            advice = f"put its API key in {KEY_VARIABLE}"
        elif "logprobs" in text:
            advice = f"serve with --max-logprobs {TOP_LOGPROBS} or more"
        elif status < 400 or status == 404:
            advice = "give the URL that has /v1/completions below it"
        said = " ".join(text.split())[:200]
        return Refused(
            Exit.ENVIRONMENT, f"{self.name} answered {status} ({said}): {advice}"
        )


def _root_of(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/v1")
            return f"{parts.scheme}://{parts.netloc}{path}"
    raise KvpatchError(Exit.USAGE, "write the server's URL as http://HOST:PORT")


def _extend(reply: Reply, choice: dict[str, Any], seconds: float) -> None:
    if not reply.tokens:
        reply.seconds = seconds
    reply.tokens += choice.get("token_ids") or []
    for step in (choice.get("logprobs") or {}).get("top_logprobs") or []:
        # A NaN arrives as null.
        values = {t: math.nan if v is None else float(v) for t, v in step.items()}
        if values:
            reply.logprobs.append(
                {t: v if math.isfinite(v) else _IMPOSSIBLE for t, v in values.items()}
            )
