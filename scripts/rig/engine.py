"""vLLM's real engine on a CPU, from any tree, in a process of its own."""

import logging
import os
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kvpatch.errors import Unavailable
from kvpatch.side import Side
from kvpatch.verify.script import new_salt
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
Drafts = dict[tuple[int, int], list[float]]
"""(tokens computed, position drafted from) -> the drafter's last hidden state."""


class EngineError(Unavailable):
    """The engine refused to start, or failed; the message ends with its error."""


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    logprobs: list[list[float]]
    """For each generated token, the highest logprobs in falling order."""
    cached_tokens: int
    seconds: float
    """From submission to the first token."""
    drafts: Drafts = field(default_factory=dict)
    transfer: dict[str, Any] | None = None
    """What a prefiller gives its decoder: `kv_transfer_params`."""

    def distance(self, other: "Reply") -> float:
        """Return the largest difference between two replies' logprobs."""
        return largest_gap(zip(self.logprobs, other.logprobs, strict=True))

    def draft_distance(self, other: "Reply") -> float:
        """Return the largest difference between the two drafters' hidden states.

        The target's logprobs can't show wrong KV in a drafter: it only drafts worse.
        """
        shared = self.drafts.keys() & other.drafts.keys()
        if not shared:
            raise ValueError("the replies have no draft at the same place")
        return largest_gap((self.drafts[at], other.drafts[at]) for at in shared)


def largest_gap(pairs: Iterable[tuple[list[float], list[float]]]) -> float:
    gaps = [abs(a - b) for pair in pairs for a, b in zip(*pair, strict=True)]
    # max() would pass over a NaN.
    return max(gap if gap == gap else float("inf") for gap in gaps)


class Host:
    """A `vllm.LLM`, in the process that runs it."""

    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        from vllm import LLM

        self.engine = LLM(str(model), **options).llm_engine
        overlay.assert_tree()
        self.scheduler = self.engine.engine_core.engine_core.scheduler

    def pages(self) -> list[int]:
        """Return the page of each KV-cache group, in tokens."""
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        # Mamba's block may have been lowered to the unit.
        return [getattr(m, "page_tokens", None) or m.block_size for m in managers]

    def cold(self, prompt: Tokens, max_tokens: int = 1) -> Reply:
        """Decode under a new salt, so that nothing cached can be used."""
        return self.generate([prompt], max_tokens, new_salt())[0]

    def generate(
        self,
        prompts: Sequence[Tokens],
        max_tokens: int = 1,
        salt: str | None = None,
        extra_args: dict[str, Any] | None = None,
    ) -> list[Reply]:
        """Decode greedily. All the prompts are waiting when the first step starts."""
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
        drafts = self.take_drafts()
        return [_reply(outputs[n], seconds[n], drafts.get(n, {})) for n in names]

    def take_drafts(self) -> dict[str, Drafts]:
        return {}


def top_logprobs(values: Sequence[float]) -> list[float]:
    """Order one step's logprobs, so that two tokens that tie may swap ranks."""
    return sorted(values, reverse=True)[:TOP_LOGPROBS]


def _reply(output: Any, seconds: float, drafts: Drafts) -> Reply:
    completion = output.outputs[0]
    logprobs = [
        top_logprobs([entry.logprob for entry in step.values()])
        for step in completion.logprobs
    ]
    tokens, hit = list(completion.token_ids), output.num_cached_tokens
    return Reply(tokens, logprobs, hit, seconds, drafts, output.kv_transfer_params)


class Logged(AbstractContextManager[Any]):
    """vLLM in another process, which prints to a file. Use it in a `with` block."""

    def __init__(self) -> None:
        self._log = tempfile.NamedTemporaryFile(prefix="vllm-")  # noqa: SIM115

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def failure(self, problem: object) -> EngineError:
        return EngineError(f"the engine failed:\n{self.log()[-3000:]}\n{problem}")

    def close(self) -> None:
        self._log.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


class Engine(Logged):
    """Has the methods of its `host`, which runs in a process of its own.

    `options` are LLM's own. If this process has not imported vLLM the engine is
    forked from it, so `environment.preload()` speeds up each start.
    """

    host = Host

    def __init__(
        self,
        tree: Path,
        kernels: Path,
        model: Path,
        variables: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._side, self._is_idle = Side(), True
        try:
            self._run(_prepare, Path(self._log.name), tree, kernels, variables or {})
            self._run(_start, self.host, model, OPTIONS | options)
        except BaseException:
            self.close()
            raise

    def __getattr__(self, method: str) -> Any:
        getattr(self.host, method)
        return lambda *args, **options: self._run(_on_host, method, args, options)

    def close(self) -> None:
        self._side.close()
        super().close()

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self._is_idle:
            raise EngineError("an earlier call to the engine failed or was cut short")
        self._is_idle = False
        try:
            answer = self._side.call(_guarded, function, *args)
        except (EngineError, BrokenExecutor) as error:
            raise self.failure(error) from None
        self._is_idle = True
        return answer


_host: Host


def _guarded(function: Callable[..., Any], *args: Any) -> Any:
    """To unpickle one of vLLM's own errors, the parent would import vLLM."""
    try:
        return function(*args)
    except Exception:
        raise EngineError(traceback.format_exc()) from None


def _prepare(log: Path, tree: Path, kernels: Path, more: Mapping[str, str]) -> None:
    environment.send_output_to(log)
    logging.disable(logging.NOTSET)
    # One process, so that a burst reaches the scheduler between two steps.
    os.environ.update(more, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    environment.activate(tree, kernels)


def _start(host: type[Host], model: Path, options: dict[str, Any]) -> None:
    global _host
    _host = host(model, options)


def _on_host(method: str, args: Any, options: Any) -> Any:
    return getattr(_host, method)(*args, **options)
