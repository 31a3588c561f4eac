"""Times and weighs the real scheduler, in a `Side`'s process."""

import cProfile
import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from benchmark.driver import Driver
from kvpatch.sim import Layout
from kvpatch.sim.simulator import Hasher
from kvpatch.traffic.calls import Call
from kvpatch.traffic.replay import tokens_of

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


_timed: dict[str, tuple[Driver, Hasher, _Stopwatch]] = {}


@contextmanager
def frozen_heap() -> Iterator[None]:
    """As in the engine, the collector runs but skips what was built before."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _send(driver: Driver, batch: Sequence[Call], hasher: Hasher) -> None:
    """Send the calls at once, and run them to their end."""
    with frozen_heap():
        for call in batch:
            driver.send(call, hasher)
        driver.drain()


def start_timing(variant: str, layout: Layout, full_pool: bool) -> None:
    """Build a new scheduler for `time_batch`."""
    driver, watch = Driver(layout, full_pool), _Stopwatch()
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

    _timed[variant] = driver, hasher, watch


def time_batch(variant: str, batch: Sequence[Call]) -> None:
    driver, hasher, _ = _timed[variant]
    _send(driver, batch, hasher)


def stop_timing(variant: str) -> dict[str, list[int]]:
    """Nanoseconds of each piece of hashing and scheduling. Runs repeat exactly."""
    return _timed.pop(variant)[2].laps


def peak_bytes(layout: Layout, batches: Batches, full_pool: bool) -> int:
    """The most that the scheduler, its pool and its requests hold at once."""
    Driver(layout)  # What is built only once is not the scheduler's.
    tracemalloc.start()
    try:
        driver = Driver(layout, full_pool)
        for batch in batches:
            _send(driver, batch, driver.hasher)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def metadata(layout: Layout, batches: Batches, full_pool: bool) -> tuple[int, int, int]:
    """The pool's most keys, and the KV events and their bytes on the wire."""
    driver = Driver(layout, full_pool)
    events: list[Any] = []
    publisher = driver.scheduler.kv_event_publisher
    publisher.publish = lambda batch: events.extend(batch.events)
    keys = 0
    for batch in batches:
        _send(driver, batch, driver.hasher)
        keys = max(keys, len(driver.pool.cached_block_hash_to_block))
    return keys, len(events), sum(len(msgspec.msgpack.encode(e)) for e in events)


def lookups(
    layout: Layout, earlier: Call, probes: dict[str, Call]
) -> dict[str, tuple[int, int, int]]:
    """Each probe's hit after `earlier`, its least time in ns, and its calls."""
    driver = Driver(layout)
    driver.send(earlier, driver.hasher)
    driver.drain()
    driver.step()  # Blocks may be indexed only when the next step starts.
    found = {}
    for name, call in probes.items():
        request = driver.request(tokens_of(call.prompt))
        watch = _Stopwatch()
        lookup = watch.wrap("scheduling", driver.manager.get_computed_blocks)
        with frozen_heap():
            hits = [lookup(request)[1] for _ in range(_LOOKUPS)]
        with cProfile.Profile() as profile:
            driver.manager.get_computed_blocks(request)
        calls = sum(entry.callcount for entry in profile.getstats())
        found[name] = hits[0], min(watch.laps["scheduling"]), calls
    return found
