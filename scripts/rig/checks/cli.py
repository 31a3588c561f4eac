"""The command line of scripts/test."""

import argparse
import os
import sys
import time
from pathlib import Path

from kvpatch.errors import KvpatchError
from kvpatch.pins import Pin, Tier, all_pins, get_pin
from kvpatch.series import read_series
from rig import bootstrap, environment, preload, trees
from rig.checks import pytests, stages
from rig.checks.jobs import Finished, Job, run_all
from rig.paths import SCRATCH

STAGES = {
    "lint": "ruff and mypy on our code and the patches' lines; export is up to date",
    "scripts": "the tests of kvpatch and of this rig",
    "core": "tests/v1/core: the real scheduler and planner, without a model",
    "upstream": "vLLM's own tests: all that pass on stock pass patched",
    "patches": "each patch's tests fail without its code and pass with it",
    "e2e": "tests/v1/e2e: the real engine on a CPU, cold against warm",
}
_STAGES_FOR_ANY_TREE = ["core", "upstream", "e2e"]
_FAILURES_SHOWN = 20


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/test",
        description="Set up what is missing, then prove the series.",
        epilog="stages:\n"
        + "".join(f"  {name:9} {what}\n" for name, what in STAGES.items())
        + "\nA fixes-only release gets the checks in `scripts`. --all and --pin add\n"
        + f"{', '.join(stages.FOR_FIXES)}.\n"
        + "\nThe exit status is 0 if everything passed and 1 if anything failed.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--pin", action="append", help="test this release, such as 0.28.0; repeatable")
    extent = parser.add_mutually_exclusive_group().add_argument
    extent(
        "--all",
        action="store_true",
        help="add the tests marked slow, and test the fixes-only releases in full",
    )
    extent("--slow", action="store_true", help="run only the tests marked slow")
    add("--stage", action="append", choices=STAGES, help="run this stage; repeatable")
    add(
        "--patch",
        action="append",
        metavar="NAME",
        help="run the patches stage on this patch alone; repeatable",
    )
    add("--jobs", type=int, help="processes to run at once (default: the cores)")
    add("--tree", type=Path, help="test this vLLM source tree instead of the series")
    add(
        "--upstream",
        nargs=argparse.REMAINDER,
        help="give all that follows to pytest, inside the vLLM tree, and do no more",
    )
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if args.slow and (args.patch or set(args.stage or ()) - {*stages.WITH_SLOW_TESTS}):
        parser.error(f"--slow goes with {', '.join(stages.WITH_SLOW_TESTS)} only")
    if args.tree:
        args.tree = args.tree.resolve()
        if not (args.tree / "vllm" / "__init__.py").exists():
            parser.error(f"{args.tree} is not a vLLM source tree")
        if args.patch or set(args.stage or ()) - set(_STAGES_FOR_ANY_TREE):
            parser.error(f"--tree goes with {', '.join(_STAGES_FOR_ANY_TREE)} only")
    try:
        pins = [get_pin(version) for version in dict.fromkeys(args.pin or ())] or [
            pin for pin in all_pins() if args.all or pin.tier is Tier.FULL
        ]
        known = {patch.name for pin in pins for patch in read_series(pin)}
        if unknown := sorted(set(args.patch or ()) - known):
            parser.error(f"there is no patch {unknown[0]!r}: see `kvpatch list`")
        bootstrap.enter()
        if args.upstream is not None:
            _become_pytest(args.tree or trees.patched(pins[0]), args.upstream)
        if args.tree:
            os.environ[trees.PIN_VARIABLE] = args.pin[0] if args.pin else ""
            pins = [trees.pin_of(args.tree)]
        return _run(args, pins)
    except KvpatchError as error:
        print(f"scripts/test: {error}", file=sys.stderr)
        return error.code
    except KeyboardInterrupt:
        return 130


def _become_pytest(tree: Path, args: list[str]) -> None:
    os.chdir(tree)
    command = [sys.executable, "-m", "pytest", *pytests.UPSTREAM_OPTIONS, *args]
    os.execve(sys.executable, command, environment.for_child(tree))


def _run(args: argparse.Namespace, pins: list[Pin]) -> int:
    start = time.monotonic()
    default = _STAGES_FOR_ANY_TREE if args.tree else STAGES
    chosen = args.stage or (["patches"] if args.patch else default)
    marks = stages.EVERY if args.all else stages.QUICK
    if args.slow:
        marks = stages.SLOW
        chosen = [stage for stage in chosen if stage in stages.WITH_SLOW_TESTS]
    only_fixes = all(pin.tier is Tier.FIXES for pin in pins)
    jobs: list[Job] = []
    if args.stage or not only_fixes:
        jobs += stages.shared_jobs(chosen, marks)
    if set(chosen) != {"scripts"}:
        for pin in pins:
            tree = args.tree or trees.patched(pin)
            its = set(chosen)
            if pin.tier is Tier.FIXES and not args.stage:
                its &= set(stages.FOR_FIXES)
            jobs += stages.pin_jobs(its, pin, tree, args.patch or (), marks)
    if set(chosen) - {"lint", "scripts"}:
        with bootstrap.step("importing vLLM's libraries"):
            preload.libraries()
    logs = SCRATCH / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    print(f"{len(jobs)} jobs, with logs in {logs}", flush=True)

    finished = []
    for done in run_all(jobs, args.jobs or _cores(), logs):
        print(_row(done), flush=True)
        finished.append(done)
    finished.sort(key=lambda done: done.job.name)
    return _summarise(finished, time.monotonic() - start)


def _cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _row(done: Finished) -> str:
    result = done.result
    failed = [f"{len(result.failures)} failed"] if result.failures else []
    counts = ", ".join([f"{result.passed:5} ok", *failed, *result.notes])
    verdict = "FAILED" if failed else "ok"
    return f"{verdict:6} {done.job.name:28} {done.seconds:4.0f} s {counts}"


def _summarise(finished: list[Finished], seconds: float) -> int:
    for done in finished:
        if failures := done.result.failures:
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
