"""Replays a workload on either side. Stock's outcomes never change, so are kept."""

import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from kvpatch.files import replace_file
from kvpatch.side import Side
from kvpatch.sim import Layout, Simulator
from kvpatch.sim.connectors import cpu_offload
from kvpatch.traffic import yardsticks
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.replay import Replayer
from kvpatch.traffic.yardsticks import Score
from rig.paths import SCRIPTS

_CODE = "benchmark/replays.py", "kvpatch/traffic/*.py", "kvpatch/sim/*.py"
"""What an outcome depends on, beside its job and the release."""


@dataclass(frozen=True)
class Job:
    workload: Workload
    layout: Layout
    tier_blocks: int = 0
    in_flight: int = 1

    def resized(self, blocks: int, tier_blocks: int) -> "Job":
        layout = replace(self.layout, num_blocks=blocks)
        return replace(self, layout=layout, tier_blocks=tier_blocks)


@dataclass(frozen=True)
class Outcome:
    score: Score
    mean_in_flight: float
    blocks_stored: int
    blocks_loaded: int


def start(side: Side, job: Job, folder: Path | None) -> Callable[[], Outcome]:
    """Queue a job unless `folder` has its outcome, and return a function that waits."""
    path = folder and folder / _file_name(job)
    if path and path.exists():
        return lambda: pickle.loads(path.read_bytes())
    future = side.submit(replay, job)

    def wait() -> Outcome:
        outcome = future.result()
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, pickle.dumps(outcome))
        return outcome

    return wait


def replay(job: Job) -> Outcome:
    """Runs in a `Side`. The pool and the tier start full of unrelated prompts."""
    tier = cpu_offload(job.tier_blocks) if job.tier_blocks else {}
    simulator = Simulator(job.layout, **tier)
    simulator.fill_pool(job.tier_blocks)
    found = _replayer(job.workload).run(simulator, in_flight=job.in_flight)
    simulator.drain()
    if job.in_flight == 1:
        _check_limits(job, found.hits)
    return Outcome(
        yardsticks.score(job.workload, found.hits, found.recomputed),
        found.mean_in_flight,
        simulator.worker.blocks_stored,
        simulator.worker.blocks_loaded,
    )


@lru_cache(maxsize=1)
def _replayer(workload: Workload) -> Replayer:
    """It keeps the hashes, which would be most of each further run."""
    return Replayer(workload)


def _check_limits(job: Job, hits: list[int]) -> None:
    for index, (hit, limit) in enumerate(zip(hits, job.workload.limits, strict=True)):
        if hit > limit:
            raise RuntimeError(
                f"request {index} of {job.workload.name} hits {hit} tokens, but only "
                f"{limit} were ever computed: {job.layout}"
            )


@cache
def _code() -> bytes:
    paths = (path for pattern in _CODE for path in sorted(SCRIPTS.glob(pattern)))
    return b"".join(path.read_bytes() for path in paths)


def _file_name(job: Job) -> str:
    return hashlib.sha256(repr(job).encode() + _code()).hexdigest()
