"""One replay for each set of flags. These functions run in a side."""

import gc
import os
import pickle
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from kvpatch.advise import deployment, model
from kvpatch.advise.deployment import REFUSALS, Deployment, Shape
from kvpatch.advise.job import Model
from kvpatch.advise.side import FORK
from kvpatch.errors import Exit, KvpatchError
from kvpatch.sim import Layout
from kvpatch.traffic import replay, trace
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.options import Options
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


@dataclass(frozen=True)
class _Trial:
    layout: Layout
    tier_blocks: int = 0
    """Of the CPU tier, if there is one."""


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


def _read_trace(path: Path, options: Options, source: Source | None) -> trace.Trace:
    """In a fork, as vLLM's renderer has threads and this process will fork again."""
    with ProcessPoolExecutor(1, FORK) as fork:
        return fork.submit(trace.load, path, options, source).result()


def smallest_pool(layout: Layout) -> int:
    return _deployment.min_blocks(layout)


def run(workload: Workload, layouts: Sequence[Layout], fill: bool) -> list[Outcome]:
    return _run_all(workload, [(_Trial(layout), None) for layout in layouts], fill)


def _run_all(
    workload: Workload, trials: Sequence[tuple[_Trial, Path | None]], fill: bool
) -> list[Outcome]:
    """Each outcome is also left in its file, as soon as it is known."""
    global _workload
    _workload = workload
    # As in an engine that has started, so that the scheduler's time is comparable.
    gc.freeze()
    gc.set_threshold(_PYTHONS_THRESHOLD)
    processes = min(len(trials), os.cpu_count() or 1, _MAX_PROCESSES)
    with ProcessPoolExecutor(max(processes, 1), FORK) as forks:
        futures = [forks.submit(_run_into, *trial, fill) for trial in trials]
        return [future.result() for future in futures]


def _run_into(trial: _Trial, file: Path | None, fill: bool) -> Outcome:
    outcome = _run(trial, fill)
    if file:
        draft = file.with_suffix(".draft")
        draft.write_bytes(pickle.dumps(outcome))
        draft.replace(file)
    return outcome


def _run(trial: _Trial, fill: bool) -> Outcome:
    left = len(_workload.calls)

    def count(done: int = 1) -> None:
        nonlocal left
        left -= done
        with replies.get_lock():
            replies.value += done

    try:
        simulator = _deployment.simulator(trial.layout, trial.tier_blocks)
        if fill:
            simulator.fill_pool()
        found = replay.Replayer(_workload).run(simulator, on_reply=count)
    except REFUSALS as error:
        count(left)
        return Outcome(refusal=deployment.one_line(error))
    hashing = replay.hashing_seconds(_workload, simulator)
    return Outcome(found.hits, found.seconds + hashing)
