"""What a side does: it builds one deployment, and replays traffic through it."""

import gc
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvpatch import side
from kvpatch.advise import gpu
from kvpatch.advise.deployment import REFUSALS, Deployment, Shape
from kvpatch.advise.job import Model
from kvpatch.errors import Exit, KvpatchError
from kvpatch.sim import Layout
from kvpatch.traffic import replay
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.flags import parse_flags
from kvpatch.traffic.front_end import one_line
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
_args: Namespace
_deployment: Deployment


def import_vllm(root: str, overlay: side.Overlay, device: str) -> None:
    """What vLLM prints is dropped: errors come as such."""
    quiet = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(quiet, descriptor)
    side.use_vllm(root, overlay)
    if device == "gpu":
        gpu.install()


def read_flags(what: Model, strict: bool) -> Source | None:
    global _args
    _args = parse_flags(what.name or "none", what.flags, strict)
    name, served = what.name or _args.tokenizer, _args.served_model_name or ()
    return Source(name, tuple(what.flags), tuple(served)) if name else None


def build(what: Model) -> Shape:
    global _deployment
    _deployment = Deployment(what, _args)
    try:
        return _deployment.shape()
    except REFUSALS as error:
        message = f"vLLM would not start: {one_line(error)}"
        raise KvpatchError(Exit.USAGE, message) from None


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
