"""Times and weighs the real scheduler.

Importing this imports vLLM, so only a `Side`'s process does.
"""

import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from benchmark.driver import Driver, tokens_of
from benchmark.traffic import Call
from rig.adapter import requests
from rig.layout import Layout

Batches = Sequence[Sequence[Call]]
_LOOKUPS = 5


class _Stopwatch:
    """CPU time of each call that it wraps, less that of wrapped calls within."""

    def __init__(self) -> None:
        self.laps: dict[str, list[int]] = {"hashing": [], "scheduling": []}
        self._counted = 0

    def wrap(self, kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        laps = self.laps[kind]

        def timed(*args: Any) -> Any:
            start = time.thread_time_ns() - self._counted
            result = function(*args)
            lap = time.thread_time_ns() - self._counted - start
            self._counted += lap
            laps.append(lap)
            return result

        return timed


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """As in the engine, the collector runs but skips what start-up built."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _run(driver: Driver, batches: Batches, hasher: Any) -> Iterator[None]:
    """Send each batch at once, and pause when it has finished."""
    for batch in batches:
        for call in batch:
            driver.add(call, tokens_of(call), hasher)
        driver.drain()
        yield


def laps(layout: Layout, batches: Batches) -> dict[str, list[int]]:
    """Nanoseconds of each piece of hashing and scheduling. Runs repeat exactly."""
    driver, watch = Driver(layout), _Stopwatch()
    scheduler = driver.scheduler
    for name in ("add_request", "schedule", "update_from_output"):
        setattr(scheduler, name, watch.wrap("scheduling", getattr(scheduler, name)))
    timed = watch.wrap("hashing", driver.hasher)
    unit = scheduler.hash_block_size

    def hasher(request: Any) -> list[bytes]:
        # Most tokens complete no unit, and reading the clock would outweigh those.
        due = request.num_tokens - layout.lookahead >= unit * (
            len(request.block_hashes) + 1
        )
        return (timed if due else driver.hasher)(request)

    with _frozen_heap():
        for _ in _run(driver, batches, hasher):
            pass
    return watch.laps


def peak_bytes(layout: Layout, batches: Batches) -> int:
    """The most that the scheduler, its pool and its requests hold at once."""
    Driver(layout)  # What is built only once is not the scheduler's.
    tracemalloc.start()
    try:
        with _frozen_heap():
            driver = Driver(layout)
            for _ in _run(driver, batches, driver.hasher):
                pass
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def metadata(layout: Layout, batches: Batches) -> tuple[int, int, int]:
    """The pool's most keys, and the KV events and their bytes on the wire."""
    driver = Driver(layout)
    events = requests.record_events(driver.scheduler)
    keys = max(
        requests.cached_keys(driver.scheduler)
        for _ in _run(driver, batches, driver.hasher)
    )
    return keys, len(events), sum(len(msgspec.msgpack.encode(e)) for e in events)


def lookups(
    layout: Layout, earlier: Call, probes: dict[str, Call]
) -> dict[str, tuple[int, int]]:
    """Each probe's hit after `earlier`, and its least lookup time in nanoseconds."""
    driver = Driver(layout)
    driver.add(earlier, tokens_of(earlier), driver.hasher)
    driver.drain()
    driver.step()  # Blocks may be indexed only when the next step starts.
    found = {}
    for name, call in probes.items():
        request = requests.from_array(name, tokens_of(call), 1, driver.hasher)
        watch = _Stopwatch()
        lookup = watch.wrap("scheduling", requests.lookup)
        with _frozen_heap():
            hits = [lookup(driver.scheduler, request) for _ in range(_LOOKUPS)]
        found[name] = hits[0], min(watch.laps["scheduling"])
    return found
