"""Runs jobs side by side, each in a forked process with a log of its own.

A supervisor stands over each job. When the job or this process ends, however that
happens, it kills whatever the job has started.
"""

import ctypes
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

from rig import environment

_PR_SET_CHILD_SUBREAPER = 36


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
    cpu_seconds: float
    log: Path


def run_all(
    jobs: Sequence[Job], workers: int, logs: Path
) -> Generator[Finished, None, None]:
    """Yield each job as it ends."""
    waiting = sorted(jobs, key=lambda job: -job.cost)
    running: dict[int, tuple[Job, Path, IO[str], float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                job = waiting.pop(0)
                log = logs / f"{job.name.replace(' ', '-')}.log"
                log.write_bytes(b"")
                print(f"start  {job.name}", flush=True)
                report: IO[str] = tempfile.TemporaryFile("w+")  # noqa: SIM115
                supervisor = fork(_supervise, os.getpid(), job, log, report)
                running[supervisor] = job, log, report, time.monotonic()
            ended, _, usage = os.wait4(-1, 0)
            if ended in running:
                job, log, report, start = running.pop(ended)
                cpu = usage.ru_utime + usage.ru_stime
                yield Finished(job, _read(report), time.monotonic() - start, cpu, log)
    finally:
        for supervisor in running:
            os.kill(supervisor, signal.SIGTERM)
            os.waitpid(supervisor, 0)


def fork(function: Callable[..., None], *args: object) -> int:
    """Call it in a child, which exits 1 if it raises. Return the child's id."""
    if child := os.fork():
        return child
    status = 1
    try:
        function(*args)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        # Not a normal exit: that would wait for threads that tests leave.
        sys.stdout.flush()
        os._exit(status)


def _read(report: IO[str]) -> Result:
    with report:
        report.seek(0)
        text = report.read()
    return Result(**json.loads(text)) if text else Result(0, ["the job's process died"])


def _supervise(parent: int, job: Job, log: Path, report: IO[str]) -> None:
    import psutil

    environment.send_output_to(log)
    if sys.platform == "linux":  # Orphans then become this process's children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    worker = fork(_work, job, report)
    stop_signals = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    while os.getppid() == parent and not signal.sigpending() & stop_signals:
        if os.waitpid(-1, os.WNOHANG)[0] == worker:
            break
        time.sleep(0.05)
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        os.wait()


def _work(job: Job, report: IO[str]) -> None:
    try:
        result = job.run()
    except Exception as error:
        traceback.print_exc()
        result = Result(failures=[f"{type(error).__name__}: {error}"])
    print(json.dumps(asdict(result)), file=report, flush=True)
