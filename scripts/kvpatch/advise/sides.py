"""The target's vLLM as stock and as patched, each in a process, and their replays."""

import importlib
import queue
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from kvpatch.advise import trials
from kvpatch.advise.deployment import Shape
from kvpatch.advise.job import Job
from kvpatch.advise.trials import Outcome, Trial
from kvpatch.errors import KvpatchError, note
from kvpatch.side import Side
from kvpatch.sim import Layout
from kvpatch.traffic import trace
from kvpatch.traffic.calls import Workload

# Most of the cost of importing vLLM, which the sides can then share.
_LIBRARIES = ("torch._dynamo", "torch._inductor.compile_fx", "openai", "fastapi")
_LIBRARIES_OF_MODELS = ("transformers.modeling_utils", "transformers.processing_utils")


class Sides:
    """A side goes by whether it is the patched one."""

    def __init__(self, job: Job) -> None:
        sys.dont_write_bytecode |= sys.pycache_prefix is None  # No install changes.
        for name in (*_LIBRARIES, *_LIBRARIES_OF_MODELS):
            with suppress(ImportError):  # A miss costs only time.
                importlib.import_module(name)
        self._job = job
        self._sides = {False: Side(), True: Side()}
        imports, sources, builds = {}, {}, {}
        for patched, side in self._sides.items():
            where = job.root, job.overlays[patched], job.model.device
            imports[patched] = side.submit(trials.import_vllm, *where)
            sources[patched] = side.submit(trials.read_flags, job.model, patched)
            builds[patched] = side.submit(trials.build, job.model)
        imports[True].result()
        self._source = sources[True].result()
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
        arguments = Path(path), options, self._source
        return self._sides[True].submit(trace.load, *arguments).result()

    def smallest_pool(self, patched: bool, layout: Layout) -> int:
        return self._sides[patched].submit(trials.smallest_pool, layout).result()

    def replay(
        self, workload: Workload, wanted: Collection[Trial]
    ) -> Iterator[tuple[Trial, Outcome]]:
        """Yield each outcome as soon as it is known."""
        left, size = len(wanted), len(workload.calls)
        note(f"replaying {size:,} requests, {left} time{'s' * (left > 1)}")
        futures = [
            side.submit(
                trials.run_all, workload, [t for t in wanted if t.patched == patched]
            )
            for patched, side in self._sides.items()
        ]
        with tqdm(
            total=left * size, unit=" requests", leave=False, disable=None
        ) as bar:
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
