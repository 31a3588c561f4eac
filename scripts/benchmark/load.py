"""The scheduler's time under load, and its memory after many requests."""

import gc
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmark.meters import frozen_heap
from benchmark.report import Table
from benchmark.sides import Sides
from kvpatch.sim import Layout, Simulator
from kvpatch.traffic.replay import tokens_of

_PROMPT, _SYSTEM_PROMPT, _ABORTED = 1500, 1000, 1 << 20
_RUNNING = 1, 200, 1000


@dataclass(frozen=True)
class _Row:
    layout: str
    case: str
    stock_seconds: float
    patched_seconds: float
    """For one request."""
    stock_worst_step_seconds: float
    patched_worst_step_seconds: float


def _serve(layout: Layout, running: int) -> tuple[float, float]:
    """Half as many requests again as a full pool can run, all sent at once."""
    blocks = sum(
        2 if g.kind == "mamba" else min(_PROMPT, g.window or _PROMPT) // g.page + 2
        for g in layout.groups
    )
    simulator = Simulator(
        replace(
            layout,
            num_blocks=max(running, 20) * blocks,
            max_num_seqs=running,
            max_model_len=2 * _PROMPT,
            max_batched_tokens=max(8192, 64 * running),
        )
    )
    simulator.fill_pool()
    count = max(running * 3 // 2, 100)
    for index in range(count):
        simulator.add(tokens_of([(index + 10, _PROMPT)]), 24 + index % 16)
    laps = []
    with frozen_heap():
        while simulator.scheduler.requests:
            start = time.thread_time()
            simulator.step()
            laps.append(time.thread_time() - start)
    return sum(laps) / count, max(laps)


def _abort(layout: Layout) -> tuple[float, float]:
    """The first step of a very long prompt, on a known system prompt, and its abort."""
    blocks = sum(2 * _ABORTED // group.page for group in layout.groups)
    simulator = Simulator(
        replace(layout, num_blocks=blocks, max_model_len=2 * _ABORTED)
    )
    for token in (10, 11):
        simulator.serve(tokens_of([(1, _SYSTEM_PROMPT), (token, 16 * _PROMPT)]))
    request = simulator.add(tokens_of([(1, _SYSTEM_PROMPT), (12, _ABORTED)]))
    simulator.step()
    with frozen_heap():
        start = time.thread_time()
        simulator.abort(request)
        return (time.thread_time() - start,) * 2


def _allocations(layout: Layout, requests: int) -> list[int]:
    """Python's live allocations after half of the requests, and after all. Every
    other burst resends a cached prompt, and the rest continue a chat."""
    simulator = Simulator(replace(layout, num_blocks=1000, max_model_len=2 * _PROMPT))
    tokens, counts = itertools.count(10), []
    for _ in range(2):
        for _ in range(requests // 32):
            for _ in range(8):
                simulator.add(tokens_of([(1, _SYSTEM_PROMPT)]))
            chats = [next(tokens) for _ in range(4)]
            for length in (_PROMPT // 5, _PROMPT // 2):
                for token in chats:
                    simulator.add(tokens_of([(token, length)]))
                simulator.drain()
            simulator.hits.clear()
        gc.collect()
        counts.append(sys.getallocatedblocks())
    return counts


def _measure(sides: Sides, layouts: dict[str, Layout], repeats: int) -> Iterator[_Row]:
    cases = {f"{count:,} running": ("load._serve", count) for count in _RUNNING}
    for name, layout in layouts.items():
        for case, (function, *args) in {**cases, "abort": ("load._abort",)}.items():
            # The sides take turns, and each counts at its fastest.
            runs = [
                [
                    side.call(str(function), replace(layout, unit=None), *args)
                    for side in (sides.stock, sides.patched)
                ]
                for _ in range(repeats)
            ]
            yield _Row(
                name,
                case,
                *(min(r[s][i] for r in runs) for i in (0, 1) for s in (0, 1)),
            )


def _growth(sides: Sides, layouts: dict[str, Layout], requests: int) -> dict[str, int]:
    counts = {
        name: sides.patched.call("load._allocations", layout, requests)
        for name, layout in layouts.items()
    }
    return {name: after - before for name, (before, after) in counts.items()}


def _table(rows: Sequence[_Row], growth: dict[str, int], requests: int) -> Table:
    changes = ", ".join(f"{count:+,} on {name}" for name, count in growth.items())
    return Table(
        "load",
        f"From request {requests // 2:,} to {requests:,}, the series' live allocations "
        f"change by {changes}. With no unit, milliseconds for a request and for the "
        "worst step:",
        ("layout", "case", "stock", "patched", "ratio", "stock's worst", "worst"),
        [
            (
                *(row.layout, row.case),
                *(f"{row.stock_seconds * 1e3:.2f}", f"{row.patched_seconds * 1e3:.2f}"),
                f"{row.patched_seconds / row.stock_seconds:.2f}",
                f"{row.stock_worst_step_seconds * 1e3:.1f}",
                f"{row.patched_worst_step_seconds * 1e3:.1f}",
            )
            for row in rows
        ],
    )
