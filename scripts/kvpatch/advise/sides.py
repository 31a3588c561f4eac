"""The target's vLLM as stock and as patched, each in a process, and their replays."""

import queue
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace

from tqdm import tqdm

from kvpatch.advise import trials
from kvpatch.advise.deployment import Shape
from kvpatch.advise.job import Job
from kvpatch.advise.trials import Outcome, Trial
from kvpatch.errors import KvpatchError, note
from kvpatch.report import counted
from kvpatch.side import Side, preload
from kvpatch.sim import Layout
from kvpatch.traffic import trace
from kvpatch.traffic.calls import Workload


class Sides:
    """A side goes by whether it is the patched one."""

    def __init__(self, job: Job) -> None:
        sys.dont_write_bytecode |= sys.pycache_prefix is None  # No install changes.
        preload()
        self._job = job
        self._sides = {False: Side(), True: Side()}
        builds = {
            p: side.submit(trials.start, job, p) for p, side in self._sides.items()
        }
        self.shapes: dict[bool, Shape] = {True: builds[True].result()}
        self.stocks_refusal: str | None = None
        try:
            self.shapes[False] = builds[False].result()
        except KvpatchError as error:  # The series mends some faults at start-up.
            self.stocks_refusal = str(error)

    def read(self, path: str) -> trace.Trace:
        note(f"reading {path}")
        most = self.shapes[True].length_limit
        options = replace(self._job.trace_options, max_model_len=most)
        return self._sides[True].call(trials.read_trace, self._job, options)

    def smallest_pool(self, patched: bool, layout: Layout) -> int:
        return self._sides[patched].call(trials.smallest_pool, layout)

    def replay(
        self, workload: Workload, wanted: Collection[Trial]
    ) -> Iterator[tuple[Trial, Outcome]]:
        """Yield each outcome as soon as it is known."""
        left, size = len(wanted), len(workload.calls)
        note(f"replaying {size:,} requests, {counted(left, 'time')}")
        futures = [
            side.submit(trials.run_all, workload, [t for t in wanted if t.patched == p])
            for p, side in self._sides.items()
        ]
        bar = tqdm(total=left * size, unit=" requests", leave=False, disable=None)
        with bar:
            while left:
                try:
                    event = trials.events.get(timeout=0.5)
                except queue.Empty:
                    for future in filter(lambda future: future.done(), futures):
                        future.result()  # Raises what a side has raised.
                    continue
                if event:
                    left -= 1
                    yield event
                else:
                    bar.update()
