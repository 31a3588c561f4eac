"""What a side does: it builds one deployment, and replays traffic through it."""

import gc
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvpatch import side
from kvpatch.advise import gpu
from kvpatch.advise.deployment import REFUSALS, Deployment, Shape
from kvpatch.advise.job import Job
from kvpatch.errors import UsageError
from kvpatch.sim import Layout
from kvpatch.traffic import replay, trace
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.flags import parse_flags
from kvpatch.traffic.front_end import one_line
from kvpatch.traffic.options import Options
from kvpatch.traffic.tokenizing import Source

_PYTHONS_THRESHOLD = 700
events = side.FORK.Queue()
"""None for each request that is replayed, and each trial with its outcome."""


@dataclass(frozen=True)
class Trial:
    patched: bool
    layout: Layout
    tier_blocks: int = 0
    """Of the CPU tier, if there is one."""
    starts_full: bool = True


@dataclass(frozen=True)
class Outcome:
    hits: list[int] = field(default_factory=list)
    seconds: float = 0
    """Of hashing and scheduling."""
    refusal: str | None = None
    """Why vLLM did not start, or did not finish."""
    limits: frozenset[str] = frozenset()
    """What keeps this engine's hits short, a clause each."""


# A side serves one model, and its forks inherit what it has built.
_deployment: Deployment


def import_vllm(root: str, overlay: side.Overlay, device: str) -> None:
    """What vLLM prints is dropped: errors come as such."""
    quiet = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(quiet, descriptor)
    side.use_vllm(root, overlay)
    if device == "gpu":
        gpu.install()


def deploy(job: Job, patched: bool) -> Deployment:
    """Stock passes over the flags that the series adds."""
    what = job.model
    import_vllm(job.root, job.overlays.get(patched, {}), what.device)
    return Deployment(what, parse_flags(what.name or "none", what.flags, patched))


def start(job: Job, patched: bool) -> Shape:
    global _deployment
    _deployment = deploy(job, patched)
    try:
        return _deployment.shape()
    except REFUSALS as error:
        raise UsageError(f"vLLM would not start: {one_line(error)}") from None


def read_trace(job: Job, options: Options) -> trace.Trace:
    what, args = job.model, _deployment.args
    name, served = what.name or args.tokenizer, args.served_model_name or ()
    source = Source(name, tuple(what.flags), tuple(served)) if name else None
    return trace.load(Path(str(job.trace)), options, source)


def smallest_pool(layout: Layout) -> int:
    return _deployment.min_blocks(layout)


def run_all(workload: Workload, trials: Sequence[Trial]) -> None:
    # As in an engine that has started, so that the scheduler's time is comparable.
    gc.freeze()
    gc.set_threshold(_PYTHONS_THRESHOLD)
    side.map_in_forks(lambda trial: events.put((trial, run(workload, trial))), trials)


def run(workload: Workload, trial: Trial) -> Outcome:
    try:
        simulator = _deployment.simulator(trial.layout, trial.tier_blocks)
        if trial.starts_full:
            simulator.fill_pool()
        found = replay.Replayer(workload).run(
            simulator, on_reply=lambda: events.put(None)
        )
    except REFUSALS as error:
        return Outcome(refusal=one_line(error))
    seconds = found.seconds + replay.hashing_seconds(workload, simulator)
    limits = {
        f"Mamba's block is {group.page:,} tokens"
        for group in simulator.layout.groups
        if group.kind == "mamba"
    }
    if simulator.layout.eagle_drop:
        limits.add("a hit drops its last block for the drafter")
    return Outcome(found.hits, seconds, limits=frozenset(limits))
