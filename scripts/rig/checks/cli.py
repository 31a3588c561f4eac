"""The command line of scripts/test."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from kvpatch.command import Command, whole_number
from kvpatch.pins import Pin, Tier, all_pins, get_pin
from kvpatch.series import read_series
from kvpatch.side import CORES
from rig import bootstrap, environment, trees
from rig.checks import pytests, stages
from rig.checks.jobs import Finished, Job, run_all
from rig.paths import SCRATCH

STAGES = {
    "lint": "ruff, mypy and clashing names in the patches; export is up to date",
    "scripts": "the tests of kvpatch and this rig; every release's series applies",
    "core": "tests/scheduler: the real scheduler and planner, without a model",
    "upstream": "vLLM's own tests: all that pass on stock pass patched",
    "patches": "each patch's tests fail without its code and pass with it",
    "e2e": "tests/engine: the real engine on a CPU, cold against warm",
}
_STAGES_FOR_ANY_TREE = ["core", "upstream", "e2e"]
_FAILURES_SHOWN = 20


def _parser() -> argparse.ArgumentParser:
    parser = Command(
        prog="scripts/test",
        description="Set up what is missing, then prove the series.",
        epilog="stages:\n"
        + "".join(f"  {name:9} {what}\n" for name, what in STAGES.items())
        + "\nBy default only the main pin gets them. A fixes-only release has\n"
        + f"{', '.join(stages.FOR_FIXES)}.\n"
        + "\nThe exit status is 0 if everything passed and 1 if anything failed.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, add_more = parser.value, partial(parser.value, action="append")
    add_more("--pin", "VERSION", "test this release, such as 0.28.0; repeatable")
    extent = parser.add_mutually_exclusive_group().add_argument
    extent("--all", action="store_true", help="every release, and the slow tests too")
    extent("--slow", action="store_true", help="run only the tests marked slow")
    text = "judge this release's series in a few minutes, after `kvpatch rebase`"
    extent("--rebased", metavar="VERSION", help=text)
    add_more("--stage", "STAGE", "run this stage; repeatable", choices=STAGES)
    add_more("--patch", "NAME", "run the patches stage on this patch alone; repeatable")
    add("--jobs", "N", "processes to run at once", whole_number(1), default=CORES)
    add(
        "--tree", "TREE", "a vLLM tree to test instead of the series", trees.source_tree
    )
    text = "give all that follows to pytest, inside the vLLM tree, and do no more"
    add("--upstream", "ARGS", text, nargs=argparse.REMAINDER)
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.slow and (args.patch or set(args.stage or ()) - {*stages.WITH_SLOW_TESTS}):
        parser.error(f"--slow goes with {', '.join(stages.WITH_SLOW_TESTS)} only")
    if args.rebased and (args.pin or args.stage or args.patch or args.tree):
        parser.error("--rebased goes with --jobs only")
    if args.tree and (args.patch or set(args.stage or ()) - {*_STAGES_FOR_ANY_TREE}):
        parser.error(f"--tree goes with {', '.join(_STAGES_FOR_ANY_TREE)} only")
    pins = [get_pin(version) for version in dict.fromkeys(args.pin or ())]
    pins = pins or (all_pins() if args.all else [get_pin(args.rebased)])
    known = {patch.name for pin in pins for patch in read_series(pin)}
    if unknown := sorted(set(args.patch or ()) - known):
        parser.error(f"there is no patch {unknown[0]!r}: see `kvpatch list`")
    bootstrap.enter()
    if args.upstream is not None:
        _become_pytest(args.tree or trees.patched(pins[0]), args.upstream)
    if args.tree:
        os.environ[trees.PIN_VARIABLE] = args.pin[0] if args.pin else ""
        pins = [trees.pin_of(args.tree)]
    jobs = stages.rebased_jobs(pins[0]) if args.rebased else _jobs(args, pins)
    return _run(list(jobs), args.jobs)


def _become_pytest(tree: Path, args: list[str]) -> None:
    os.chdir(tree)
    command = [sys.executable, "-m", "pytest", *pytests.UPSTREAM_OPTIONS, *args]
    os.execve(sys.executable, command, environment.for_child(tree))


def _jobs(args: argparse.Namespace, pins: list[Pin]) -> Iterator[Job]:
    default = _STAGES_FOR_ANY_TREE if args.tree else STAGES
    chosen = set(args.stage or (["patches"] if args.patch else default))
    marks = stages.EVERY if args.all else stages.QUICK
    if args.slow:
        marks = stages.SLOW
        chosen &= set(stages.WITH_SLOW_TESTS)
    if args.stage or get_pin() in pins:
        yield from stages.shared_jobs(chosen, marks)
    for pin in pins:
        its = chosen - {"scripts"}
        if pin.tier is Tier.FIXES and not args.stage:
            its &= set(stages.FOR_FIXES)
        if its:
            tree = args.tree or trees.patched(pin)
            yield from stages.pin_jobs(its, pin, tree, args.patch or (), marks)


def _run(jobs: list[Job], workers: int) -> int:
    start = time.monotonic()
    if not all(job.name.startswith("lint") for job in jobs):
        with bootstrap.step("importing vLLM's libraries"):
            environment.preload()
            pytests.warm_up()
    logs = SCRATCH / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    print(f"{len(jobs)} jobs, with logs in {logs}", flush=True)

    finished = []
    with closing(run_all(jobs, workers, logs)) as ended:
        for done in ended:
            print(_row(done), flush=True)
            finished.append(done)
    finished.sort(key=lambda done: done.job.name)
    return _summarise(finished, time.monotonic() - start)


def _row(done: Finished) -> str:
    result = done.result
    failed = [f"{len(result.failures)} failed"] if result.failures else []
    counts = ", ".join([f"{result.passed:5} ok", *failed, *result.notes])
    times = f"{done.seconds:4.0f} s ({done.cpu_seconds:3.0f} on a core)"
    verdict = "FAILED" if failed else "ok"
    return f"{verdict:6} {done.job.name:28} {times} {counts}"


def _summarise(finished: list[Finished], seconds: float) -> int:
    for done in finished:
        if done.result.failures:
            print(f"\n--- {done.job.name}: the end of {done.log}")
            print("\n".join(done.log.read_text(errors="replace").splitlines()[-60:]))
    print(f"\nSummary, after {seconds // 60:.0f} min {seconds % 60:.0f} s")
    for done in finished:
        print(_row(done))
        failures = done.result.failures
        for failure in failures[:_FAILURES_SHOWN]:
            print(f"    {failure}")
        if failures[_FAILURES_SHOWN:]:
            print(f"    and {len(failures) - _FAILURES_SHOWN} more")
    passed = sum(done.result.passed for done in finished)
    failed = sum(len(done.result.failures) for done in finished)
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)
