"""vLLM's real engine on a CPU, from any tree, in a process of its own."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from rig import environment, overlay

TOP_LOGPROBS = 10
# Right replies' logprobs differ by about 1e-6; one wrong page makes it 1e-2 or more.
TOLERANCE = 1e-4

OPTIONS: dict[str, Any] = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 256 << 20,
    # The native CPU rms_norm ignores strides, which shows as false differences.
    "compilation_config": {"custom_ops": ["none"]},
}

Tokens = Sequence[int]


class EngineError(Exception):
    """The engine refused to start, or failed; the message ends with its error."""


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    logprobs: list[list[float]]
    """For each generated token, the highest logprobs in falling order."""
    cached_tokens: int
    seconds: float
    """From submission to the first token."""

    def distance(self, other: "Reply") -> float:
        """Return the largest difference between two replies' logprobs."""
        return largest_gap(zip(self.logprobs, other.logprobs, strict=True))


def largest_gap(pairs: Iterable[tuple[list[float], list[float]]]) -> float:
    gaps = [abs(a - b) for pair in pairs for a, b in zip(*pair, strict=True)]
    # max() would pass over a NaN.
    return max(gap if gap == gap else float("inf") for gap in gaps)


class Engine:
    """A running `vllm.LLM`. Close it, or use it in a `with` block.

    `options` are LLM's own, on top of OPTIONS. If this process has not imported
    vLLM the engine is forked from it, so `preload.libraries()` speeds up each start.
    """

    def __init__(self, tree: Path, kernels: Path, model: Path, **options: Any) -> None:
        self._start(Host, tree, kernels, model, OPTIONS | options, {})

    def _start(
        self,
        host: type["Host"],
        tree: Path,
        kernels: Path,
        model: Path,
        options: dict[str, Any],
        variables: Mapping[str, str],
    ) -> None:
        method = "spawn" if "vllm" in sys.modules else "fork"
        context: Any = multiprocessing.get_context(method)
        self._pipe, theirs = context.Pipe()
        self._is_idle = False
        descriptor, log = tempfile.mkstemp(prefix="vllm-", suffix=".log")
        os.close(descriptor)
        self._log = Path(log)
        self._process = context.Process(
            target=_serve,
            args=(theirs, self._log, host, tree, kernels, model, options, variables),
            daemon=True,
        )
        self._process.start()
        theirs.close()
        try:
            self.pages: list[int] = self._receive()
            """The page of each KV-cache group, in tokens."""
        except BaseException:
            self.close()
            raise

    def generate(
        self, prompts: Sequence[Tokens], max_tokens: int = 1, salt: str | None = None
    ) -> list[Reply]:
        """Decode greedily. All the prompts are waiting when the first step starts."""
        return self._call("generate", prompts, max_tokens, salt)

    def cold(self, prompt: Tokens, max_tokens: int = 1) -> Reply:
        """Decode under a new salt, so that nothing cached can be used."""
        return self.generate([prompt], max_tokens, salt=uuid.uuid4().hex)[0]

    def abort_after(self, prompt: Tokens, num_steps: int) -> None:
        """Run a request for some steps, and then end it as a disconnect does."""
        self._call("abort_after", prompt, num_steps)

    def drop_copies(self, drop: bool) -> None:
        """Break, or mend, copy-on-write: the worker is not told of page copies."""
        self._call("drop_copies", drop)

    def log(self) -> str:
        """Return all that the engine has printed."""
        return self._log.read_text(errors="replace")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._log.unlink(missing_ok=True)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: str, *args: Any) -> Any:
        if not self._is_idle:
            raise EngineError("an earlier call to the engine failed or was cut short")
        self._is_idle = False
        self._pipe.send((method, args))
        return self._receive()

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except EOFError:
            answer = EngineError("the engine's process died")
        if isinstance(answer, EngineError):
            raise EngineError(f"{self.log()[-3000:]}\n{answer}")
        self._is_idle = True
        return answer


class Host:
    """The engine's side of the pipe."""

    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        from vllm import LLM

        self.engine = LLM(str(model), **options).llm_engine
        overlay.assert_tree()
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.schedule = self.scheduler.schedule

    def pages(self) -> list[int]:
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        # Mamba's block may have been lowered to the unit.
        return [getattr(m, "page_tokens", None) or m.block_size for m in managers]

    def generate(
        self,
        prompts: Sequence[Tokens],
        max_tokens: int,
        salt: str | None,
        extra_args: dict[str, Any] | None = None,
    ) -> list[Reply]:
        from vllm import SamplingParams

        sampling = partial(
            SamplingParams,
            temperature=0,
            max_tokens=max_tokens,
            ignore_eos=True,
            logprobs=TOP_LOGPROBS,
            detokenize=False,
            extra_args=extra_args,
        )
        names = [uuid.uuid4().hex for _ in prompts]
        start = time.perf_counter()
        for name, prompt in zip(names, prompts, strict=True):
            request = {"prompt_token_ids": list(prompt)}
            extra = {"cache_salt": salt} if salt else {}
            # The seed decides only which drafts are accepted.
            params = sampling(seed=len(prompt))
            self.engine.add_request(name, {**request, **extra}, params)
        seconds: dict[str, float] = {}
        outputs = {}
        while self.engine.has_unfinished_requests():
            for output in self.engine.step():
                seconds.setdefault(output.request_id, time.perf_counter() - start)
                outputs[output.request_id] = output
        return self.replies([(outputs[name], seconds[name]) for name in names])

    def replies(self, timed_outputs: list[tuple[Any, float]]) -> list[Reply]:
        return [_reply(output, seconds) for output, seconds in timed_outputs]

    def abort_after(self, prompt: Tokens, num_steps: int) -> None:
        from vllm import SamplingParams

        name = uuid.uuid4().hex
        sampling = SamplingParams(max_tokens=num_steps + 1, detokenize=False)
        self.engine.add_request(name, {"prompt_token_ids": list(prompt)}, sampling)
        for _ in range(num_steps):
            self.engine.step()
        self.engine.abort_request([name])

    def drop_copies(self, drop: bool) -> None:
        def schedule_without_copies(*args: Any, **kwargs: Any) -> Any:
            output = self.schedule(*args, **kwargs)
            output.kv_cache_block_copies = None
            return output

        self.scheduler.schedule = schedule_without_copies if drop else self.schedule


def top_logprobs(values: Sequence[float]) -> list[float]:
    """Order one step's logprobs, so that two tokens that tie may swap ranks."""
    return sorted(values, reverse=True)[:TOP_LOGPROBS]


def _reply(output: Any, seconds: float) -> Reply:
    completion = output.outputs[0]
    logprobs = [
        top_logprobs([entry.logprob for entry in step.values()])
        for step in completion.logprobs
    ]
    return Reply(
        list(completion.token_ids), logprobs, output.num_cached_tokens, seconds
    )


def _serve(
    pipe: Connection,
    log: Path,
    host_class: type[Host],
    tree: Path,
    kernels: Path,
    model: Path,
    options: dict[str, Any],
    variables: Mapping[str, str],
) -> None:
    environment.send_output_to(log)
    os.environ.update(variables)
    environment.activate(tree, kernels)
    # One process, so that a burst reaches the scheduler between two steps.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    try:
        host = host_class(model, options)
        pipe.send(host.pages())
        parent = multiprocessing.parent_process()
        assert parent is not None
        while parent.sentinel not in wait([pipe, parent.sentinel]):
            method, args = pipe.recv()
            pipe.send(getattr(host, method)(*args))
    except Exception:
        pipe.send(EngineError(traceback.format_exc()))
