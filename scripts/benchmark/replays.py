"""Queues replays on both sides. Stock's never change, so they are kept."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path

from benchmark.sides import Side, Sides
from kvpatch.files import replace_file
from kvpatch.sim import Layout
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.replay import Replay
from rig.paths import SCRIPTS

Key = tuple[int, str]
"""A pool's size, and a variant."""
Plan = dict[Key, tuple[Side, Layout]]


def start(
    sides: Sides,
    workload: Workload,
    plan: Plan,
    folder: Path | None,
    full_pool: bool,
    in_flight: int = 1,
) -> Callable[[], dict[Key, Replay]]:
    """Queue the replays, and return a function that waits for them."""
    paths = {
        (side, layout): folder / _name(workload, layout, full_pool, in_flight)
        for side, layout in plan.values()
        if folder and side is sides.stock
    }
    found = {
        run: Replay(**json.loads(path.read_text()))
        for run, path in paths.items()
        if path.exists()
    }
    futures = {
        (side, layout): side.submit(
            "driver.replay_one", workload, layout, full_pool, in_flight
        )
        for side, layout in dict.fromkeys(plan.values())
        if (side, layout) not in found
    }

    def wait() -> dict[Key, Replay]:
        for run, future in futures.items():
            found[run] = future.result()
            if run in paths:
                paths[run].parent.mkdir(parents=True, exist_ok=True)
                replace_file(paths[run], json.dumps(asdict(found[run])).encode())
        if in_flight == 1:
            for (_, variant), run in plan.items():
                _check_limits(workload, found[run], f"{variant} on {run[1]}")
        return {key: found[run] for key, run in plan.items()}

    return wait


def _check_limits(workload: Workload, replay: Replay, who: str) -> None:
    pairs = zip(replay.hits, workload.limits, strict=True)
    for index, (hit, limit) in enumerate(pairs):
        if hit > limit:
            raise RuntimeError(
                f"request {index} of {workload.name} hits {hit} tokens, but only "
                f"{limit} were ever computed: {who}"
            )


@cache
def _code() -> bytes:
    patterns = "benchmark/driver.py", "kvpatch/traffic/replay.py", "kvpatch/sim/*.py"
    paths = (path for pattern in patterns for path in sorted(SCRIPTS.glob(pattern)))
    return b"".join(path.read_bytes() for path in paths)


def _name(workload: Workload, layout: Layout, full_pool: bool, in_flight: int) -> str:
    inputs = f"{workload.digest} {full_pool} {in_flight} {layout}"
    return f"{hashlib.sha256(inputs.encode() + _code()).hexdigest()[:32]}.json"
