"""The scheduler's CPU time and memory: idle, saturated, on a long prompt, and aged."""

import gc
import itertools
import math
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from benchmark.report import Table
from benchmark.sides import NO_UNIT, PATCHED, STOCK, STOCK_UNIT, VARIANTS, Sides
from kvpatch.sim import Layout, Simulator
from kvpatch.traffic.replay import tokens_of

PROMPT, REPLY = 1500, 32
RUNNING = 1000
LONG_PROMPT = 1 << 20
_CHATS, _TURNS = 8, 4
_ROUNDS = 4

_texts = itertools.count(10)

_Work = Callable[[], int]
"""Adds requests and runs them to their end. Returns how many."""


@dataclass(frozen=True)
class Row:
    layout: str
    case: str
    seconds: dict[str, float]
    """For one request, by variant."""
    peak_bytes: dict[str, int]


def _server(layout: Layout, requests: int, length: int) -> Simulator:
    """A full pool that holds so many requests of this length."""
    blocks = sum(
        2 + layout.spec_tokens
        if group.kind == "mamba"
        else min(length, group.window or length) // layout.span(group) + 2
        for group in layout.groups
    )
    layout = replace(
        layout,
        num_blocks=requests * blocks,
        max_num_seqs=requests,
        max_model_len=length + 4 * REPLY,
        max_batched_tokens=max(8192, 64 * requests),
    )
    simulator = Simulator(layout)
    simulator.fill_pool()
    return simulator


def _chats(simulator: Simulator) -> int:
    """Conversations that take turns, one request at a time."""
    chats = [list(tokens_of([(next(_texts), PROMPT)])) for _ in range(_CHATS)]
    for chat in chats * _TURNS:
        request = simulator.add(chat, REPLY)
        simulator.drain()
        chat[:] = *request.all_token_ids, *[next(_texts)] * 100
    simulator.hits.clear()
    return _CHATS * _TURNS


def idle(layout: Layout, earlier_requests: int = 0) -> tuple[Simulator, _Work]:
    simulator = _server(layout, 8 * _CHATS, 2 * PROMPT)
    for _ in range(earlier_requests // (_CHATS * _TURNS)):
        _chats(simulator)
    return simulator, lambda: sum(_chats(simulator) for _ in range(_ROUNDS))


def saturated(layout: Layout, running: int) -> tuple[Simulator, _Work]:
    """A fifth more requests than can run, after a hit that was lost to eviction."""
    simulator = _server(layout, running, PROMPT)
    lost = tokens_of([(1, PROMPT)])
    simulator.serve(lost)
    simulator.fill_pool()
    simulator.serve(lost)

    def work() -> int:
        count = running * 6 // 5
        for index in range(count):
            simulator.add(tokens_of([(next(_texts), PROMPT)]), REPLY - index % 16)
        simulator.drain()
        return count

    return simulator, work


def long_prompt(layout: Layout, length: int) -> tuple[Simulator, _Work]:
    """A cold prompt, and then its next turn."""
    simulator = _server(layout, 2, length)
    first = next(_texts), length

    def work() -> int:
        for runs in ([first], [first, (next(_texts), REPLY)]):
            simulator.serve(tokens_of(runs), REPLY)
        return 2

    return simulator, work


_Case = Callable[[Layout, int], tuple[Simulator, _Work]]


def seconds(case: _Case, layout: Layout, size: int) -> float:
    """The time of a request in the step loop, which leaves out its prompt's hashing."""
    simulator, work = case(layout, size)
    total, step = 0.0, simulator.step

    def timed_step() -> object:
        nonlocal total
        start = time.thread_time()
        output = step()
        total += time.thread_time() - start
        return output

    vars(simulator)["step"] = timed_step
    gc.freeze()  # As in the engine, the collector skips what was built before.
    try:
        count = work()
    finally:
        gc.unfreeze()
    return total / count


def peak_bytes(case: _Case, layout: Layout, size: int) -> int:
    """The most that the scheduler, its pool and its requests hold at once."""
    gc.collect()
    tracemalloc.start()
    try:
        _, work = case(layout, size)
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def cases(aged: int) -> dict[str, tuple[_Case, int]]:
    return {
        "idle": (idle, 0),
        f"idle, after {aged:,}": (idle, aged),
        f"{RUNNING:,} running": (saturated, RUNNING),
        f"{LONG_PROMPT:,} tokens": (long_prompt, LONG_PROMPT),
    }


def measure(
    sides: Sides, layouts: dict[str, Layout], aged: int, repeats: int
) -> Iterator[Row]:
    for name, layout in layouts.items():
        variants = sides.variants(layout)
        for label, (case, size) in cases(aged).items():
            row = Row(name, label, dict.fromkeys(variants, math.inf), {})
            # The variants take turns, and each counts at its fastest.
            for variant, (side, own) in [*variants.items()] * repeats:
                lap = side.call(seconds, case, own, size)
                row.seconds[variant] = min(row.seconds[variant], lap)
            for variant, (side, own) in variants.items():
                row.peak_bytes[variant] = side.call(peak_bytes, case, own, size)
            yield row


def tables(rows: Sequence[Row]) -> Iterator[Table]:
    yield Table(
        "load",
        "Milliseconds for a request, and in brackets the peak megabytes. The last "
        "column divides the times, with no unit and with it:",
        ("layout", "case", *VARIANTS, "against stock"),
        [(row.layout, row.case, *_cells(row)) for row in rows],
    )


def _cells(row: Row) -> Iterator[str]:
    times = row.seconds
    for variant in VARIANTS:
        if variant in times:
            yield f"{times[variant] * 1e3:,.2f} ({row.peak_bytes[variant] / 1e6:,.1f})"
        else:
            yield "-"
    no_unit = times.get(NO_UNIT, times[PATCHED]) / times[STOCK]
    yield f"{no_unit:.2f} / {times[PATCHED] / times.get(STOCK_UNIT, times[STOCK]):.2f}"
