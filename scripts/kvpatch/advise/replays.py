"""Hands replays to the two sides, and yields each outcome as soon as it is known."""

import concurrent.futures
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from kvpatch.advise import trials
from kvpatch.advise.job import Job
from kvpatch.advise.side import Side
from kvpatch.errors import note
from kvpatch.traffic.calls import Workload

Key = TypeVar("Key")
Replay = tuple[bool, trials._Trial]
"""Whether it is of the patched side, and what that runs."""


class Replays:
    def __init__(self, job: Job, sides: dict[bool, Side], workload: Workload) -> None:
        self._job, self._sides, self._workload = job, sides, workload
        self._known: dict[Replay, trials.Outcome] = {}

    def run(self, wanted: Mapping[Key, Replay]) -> Iterator[tuple[Key, trials.Outcome]]:
        """No replay runs twice: a pool that is ample stands for all larger ones."""
        new = [x for x in dict.fromkeys(wanted.values()) if x not in self._known]
        for key, replay in wanted.items():
            if replay in self._known:
                yield key, self._known[replay]
        for replay, outcome in self._outcomes(new) if new else ():
            self._known[replay] = outcome
            yield from ((key, outcome) for key in wanted if wanted[key] == replay)

    def _outcomes(self, new: list[Replay]) -> Iterator[tuple[Replay, trials.Outcome]]:
        from tqdm import tqdm

        count, size = len(new), len(self._workload.calls)
        note(f"replaying {size:,} requests, {count} time{'s' * (count > 1)}")
        trials.replies.value = 0
        with (
            tempfile.TemporaryDirectory() as folder,
            tqdm(
                total=count * size, unit=" requests", leave=False, disable=None
            ) as bar,
        ):
            files = {replay: Path(folder, str(n)) for n, replay in enumerate(new)}
            futures = [
                side.submit(
                    trials._run_all, self._workload, own, not self._job.fresh_pool
                )
                for patched, side in self._sides.items()
                if (own := [(t, f) for (p, t), f in files.items() if p == patched])
            ]
            while files:
                for future in concurrent.futures.wait(futures, timeout=0.2).done:
                    future.result()  # Raises what a side has raised.
                bar.update(trials.replies.value - bar.n)
                for replay in [r for r, file in files.items() if file.exists()]:
                    yield replay, pickle.loads(files.pop(replay).read_bytes())
