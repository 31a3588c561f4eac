"""One replay for each set of flags. These functions run in a side."""

import gc
import os
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from kvpatch.advise import deployment, model
from kvpatch.advise.deployment import REFUSALS, Deployment, Shape
from kvpatch.advise.job import Model
from kvpatch.advise.side import FORK
from kvpatch.errors import Exit, KvpatchError
from kvpatch.sim import Layout
from kvpatch.traffic import replay
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.tokenizing import Source

_MAX_PROCESSES = 8
_PYTHONS_THRESHOLD = 700
replies = FORK.Value("q", 0)
"""Counts the requests that all sides have replayed, for the progress bar."""


@dataclass(frozen=True)
class Outcome:
    hits: list[int] = field(default_factory=list)
    seconds: float = 0
    """Of hashing and scheduling."""
    refusal: str | None = None
    """Why vLLM did not start, or did not finish."""


# A side serves one model, and its forks inherit what it has built.
_args: Namespace
_deployment: Deployment
_workload: Workload


def read_flags(what: Model, strict: bool) -> Source | None:
    global _args
    _args = model.parse_flags(what.name or "none", what.flags, strict)
    return deployment.tokenizer_source(what, _args)


def build(what: Model) -> Shape:
    global _deployment
    _deployment = Deployment(what, _args)
    try:
        return _deployment.shape()
    except REFUSALS as error:
        message = f"vLLM would not start: {deployment.one_line(error)}"
        raise KvpatchError(Exit.USAGE, message) from None


def smallest_pool(layout: Layout) -> int:
    return _deployment.min_blocks(layout)


def run(workload: Workload, layouts: Sequence[Layout], fill: bool) -> list[Outcome]:
    global _workload
    _workload = workload
    # As in an engine that has started, so that the scheduler's time is comparable.
    gc.freeze()
    gc.set_threshold(_PYTHONS_THRESHOLD)
    processes = min(len(layouts), os.cpu_count() or 1, _MAX_PROCESSES)
    with ProcessPoolExecutor(max(processes, 1), FORK) as forks:
        return list(forks.map(_run, layouts, [fill] * len(layouts)))


def _run(layout: Layout, fill: bool) -> Outcome:
    left = len(_workload.calls)

    def count(done: int = 1) -> None:
        nonlocal left
        left -= done
        with replies.get_lock():
            replies.value += done

    try:
        simulator = _deployment.simulator(layout)
        if fill:
            simulator.fill_pool()
        found = replay.Replayer(_workload).run(simulator, on_reply=count)
    except REFUSALS as error:
        count(left)
        return Outcome(refusal=deployment.one_line(error))
    hashing = replay.hashing_seconds(_workload, simulator)
    return Outcome(found.hits, found.seconds + hashing)
