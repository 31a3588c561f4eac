"""`vllm serve` on loopback, from any tree, with the interface of an Engine."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from kvpatch.verify.client import Client
from rig import environment
from rig.engine import OPTIONS, EngineError, Reply, Tokens, top_logprobs

HOST = "127.0.0.1"
START_SECONDS = 600
# Runs a command, and kills its process group when the pipe on stdin closes. So the
# server ends even if this process is killed.
_TETHER = 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@"'


class Server:
    """A running server. Close it, or use it in a `with` block.

    `flags` go on its command line as they are, and win over `options`.
    """

    def __init__(
        self,
        tree: Path,
        kernels: Path,
        model: Path,
        port: int = 0,
        *,
        flags: Sequence[str] = (),
        **options: Any,
    ) -> None:
        with socket.create_server((HOST, port)) as probe:
            self._port = probe.getsockname()[1]
        options = {
            **OPTIONS,
            "host": HOST,
            "port": self._port,
            "enable_prompt_tokens_details": True,
            **options,
        }
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            ["sh", "-c", _TETHER, "sh"]
            + [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
            + [_flag(name, value) for name, value in options.items()]
            + list(flags),
            cwd=tree,
            env={
                **environment.for_child(tree, kernels),
                # The worker shares the engine's process: one import of vLLM fewer.
                "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            },
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            self._wait_until_healthy()
            self._client = Client(self.url)
        except BaseException:
            self.close()
            raise

    def generate(
        self, prompts: Sequence[Tokens], max_tokens: int = 1, salt: str | None = None
    ) -> list[Reply]:
        """Decode greedily, one request after another."""
        return [self._complete(prompt, max_tokens, salt) for prompt in prompts]

    def cold(self, prompt: Tokens, max_tokens: int = 1) -> Reply:
        return self._complete(prompt, max_tokens, uuid.uuid4().hex)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self._port}"

    def chat(self, body: dict[str, Any]) -> dict[str, Any]:
        """Send a chat completion. The server must have started with its tokenizer."""
        path = "/v1/chat/completions"
        return json.loads(self._request("POST", path, json.dumps(body)))

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        return json.loads(self._request("POST", "/v1/completions", json.dumps(body)))

    def metrics(self) -> str:
        return self._request("GET", "/metrics").decode()

    def wait(self) -> None:
        """Return when the server has stopped."""
        self._process.wait()

    def log(self) -> str:
        descriptor = self._log.fileno()
        size = os.fstat(descriptor).st_size
        return os.pread(descriptor, size, 0).decode(errors="replace")

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._log.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _complete(self, prompt: Tokens, max_tokens: int, salt: str | None) -> Reply:
        (reply,) = self._client.complete([list(prompt)], max_tokens, salt)
        logprobs = [top_logprobs(list(step.values())) for step in reply.logprobs]
        return Reply(reply.tokens, logprobs, reply.hit or 0, reply.seconds)

    def _request(self, method: str, path: str, body: str | None = None) -> bytes:
        connection = HTTPConnection(HOST, self._port, timeout=120)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            data = response.read()
        finally:
            connection.close()
        if response.status != 200:
            raise EngineError(f"{self.log()[-3000:]}\n{response.status}: {data!r}")
        return data

    def _wait_until_healthy(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                self._request("GET", "/health")
                return
            time.sleep(0.2)
        raise EngineError(f"{self.log()[-3000:]}\nvllm serve did not start")


def _flag(name: str, value: Any) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
