"""Runs jobs side by side, each in a forked process with a log of its own."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeAlias

from rig import environment


@dataclass
class Result:
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def check(self, ok: object, failure: str) -> None:
        if ok:
            self.passed += 1
        else:
            self.failures.append(failure)


_Pipe: TypeAlias = "Connection[Result, Result]"


@dataclass(frozen=True)
class Job:
    name: str
    run: Callable[[], Result]
    cost: int
    """Rough seconds. Long jobs start first, so that no core idles at the end."""


@dataclass(frozen=True)
class Finished:
    job: Job
    result: Result
    seconds: float
    log: Path


def run_all(jobs: Sequence[Job], workers: int, logs: Path) -> Iterator[Finished]:
    """Yield each job as it ends."""
    context = multiprocessing.get_context("fork")
    waiting = sorted(jobs, key=lambda job: -job.cost)
    running: dict[_Pipe, tuple[BaseProcess, Job, Path, float]] = {}
    while waiting or running:
        while waiting and len(running) < workers:
            job = waiting.pop(0)
            log = logs / f"{job.name.replace(' ', '-')}.log"
            log.write_bytes(b"")
            print(f"start  {job.name}", flush=True)
            ours, theirs = context.Pipe(duplex=False)
            process: BaseProcess = context.Process(
                target=_work, args=(job, log, theirs)
            )
            process.start()
            theirs.close()
            running[ours] = (process, job, log, time.monotonic())
        ready = wait(list(running), timeout=5)
        # A dead job's children may still hold its pipe open.
        for pipe in [p for p in running if p in ready or not running[p][0].is_alive()]:
            process, job, log, start = running.pop(pipe)
            result = _receive(pipe)
            process.join()
            yield Finished(job, result, time.monotonic() - start, log)


def _receive(pipe: _Pipe) -> Result:
    with pipe:
        try:
            if pipe.poll():
                return pipe.recv()
        except EOFError:
            pass
    return Result(failures=["the job's process died"])


def _work(job: Job, log: Path, pipe: _Pipe) -> None:
    environment.send_output_to(log)
    try:
        result = job.run()
    except Exception as error:
        traceback.print_exc()
        result = Result(failures=[f"{type(error).__name__}: {error}"])
    print(f"processor time: {sum(os.times()[:4]):.0f} s", flush=True)
    pipe.send(result)
    os._exit(0)
