"""`vllm serve` on loopback, from any tree, with the interface of an Engine."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvpatch.errors import Unavailable
from kvpatch.verify.client import Client
from kvpatch.verify.script import new_salt
from kvpatch.verify.transport import Transport
from rig import environment
from rig.engine import OPTIONS, Logged, Reply, Tokens, top_logprobs

HOST = "127.0.0.1"
START_SECONDS = 600
# Runs a command, and kills its process group when the pipe on stdin closes. So the
# server ends even if this process is killed.
_TETHER = 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@"'


class Server(Logged):
    """`flags` go on its command line as they are, and win over `options`."""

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
        super().__init__()
        port = free_port(port)
        self.url = f"http://{HOST}:{port}"
        ours = {"host": HOST, "port": port, "enable_prompt_tokens_details": True}
        options = OPTIONS | ours | options
        self._process = subprocess.Popen(
            ["sh", "-c", _TETHER, "sh"]
            + [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
            + [_flag(name, value) for name, value in options.items()]
            + list(flags),
            cwd=tree,
            # The worker shares the engine's process: one import of vLLM fewer.
            env=environment.for_child(tree, kernels)
            | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            self._wait_for_health()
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
        return self._complete(prompt, max_tokens, new_salt())

    def request(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """Post the body, if there is one."""
        http = Transport(self.url, timeout=120, time_limit=math.inf)
        return http.call(path, lambda answer: bytes(answer.content), body)

    def wait(self) -> None:
        """Return when the server has stopped."""
        self._process.wait()

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        super().close()

    def _complete(self, prompt: Tokens, max_tokens: int, salt: str | None) -> Reply:
        (reply,) = self._client.complete([list(prompt)], max_tokens, salt)
        logprobs = [top_logprobs(list(step.values())) for step in reply.logprobs]
        return Reply(reply.tokens, logprobs, reply.hit or 0, reply.seconds)

    def _wait_for_health(self) -> bytes:
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(Unavailable):
                return self.request("/health")
            time.sleep(0.2)
        raise self.failure("vllm serve did not start")


def free_port(port: int = 0) -> int:
    """Return that port if it is free, or for 0 any that is."""
    try:
        with socket.create_server((HOST, port)) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        raise Unavailable(f"no server can start: {error}") from None


def _flag(name: str, value: Any) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
