"""Each patch's own tests fail without its code, and pass wherever it is taken."""

import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from kvpatch.errors import KvpatchError
from kvpatch.files import locked
from kvpatch.git import Git, complaint
from kvpatch.maintainer.changes import Change, function_of
from kvpatch.pins import Pin
from kvpatch.series import Patch, closure, read_series
from kvpatch.stock import STOCK, lay_down
from rig.checks import pytests
from rig.checks.jobs import Result
from rig.checks.pytests import FAILED, PASSED, SKIPPED, WHOLE_RUN, Outcomes
from rig.paths import SCRATCH


def _leaves_alone(step: Change, before: Change) -> bool:
    """Whether it follows that patch, and edits no helper and none of its tests."""
    edited = {path for path in step.files() if path.startswith("tests/")}
    return (
        step.git.resolve(step.old) == before.new
        and all(Path(path).name.startswith("test_") for path in edited)
        and edited.isdisjoint(test.partition("::")[0] for test in before.tests())
    )


def check(pin: Pin, names: Sequence[str] = ()) -> Result:
    """Prove the named patches, or all. One tree serves, so its bytecode stays warm."""
    series = read_series(pin)
    chosen = [patch for patch in series if not names or patch.name in names]
    tree = SCRATCH / f"patches-{pin.version}" / "tree"
    tree.parent.mkdir(parents=True, exist_ok=True)
    result = Result()
    lock = tree.with_name("lock")
    lock.mkdir(exist_ok=True)
    with locked(lock):
        git = Git(lay_down(pin, tree, series))
        commits = git("rev-list", "--reverse", f"{STOCK}..HEAD").split()
        _check_git_am(pin, series, tree, result)
        steps = [
            Change(git, f"{commit}^", commit, patch.name)
            for patch, commit in zip(series, commits, strict=True)
            if patch in chosen
        ]
        _check_in_series(steps, tree, result)
        for patch, step in zip(chosen, steps, strict=True):
            needed = closure(series, [patch])
            if step.tests() and needed != series[: series.index(patch) + 1]:
                _check_alone(pin, needed, step, result)
    result.notes.insert(0, f"{len(chosen)} patches")
    return result


def check_at_tip(tree: Path) -> Result:
    """Run every patch's tests once, on the whole series."""
    tip = Change(Git(tree), STOCK, "HEAD", "the series")
    result = Result()
    _require_passes(tip.name, tip, _run(tree, tip.tests()), result)
    return result


def _check_git_am(pin: Pin, series: list[Patch], tree: Path, result: Result) -> None:
    """`tree` comes with the series laid down."""
    git = Git(tree)
    expected = git("rev-parse", "HEAD^{tree}")
    lay_down(pin, tree)
    if series:
        am = git.attempt("am", *(patch.path for patch in series))
        if am.returncode:
            git("am", "--abort")
        same = git("rev-parse", "HEAD^{tree}") == expected
        result.check(same, f"git am does not give the series ({complaint(am)})")


def _check_in_series(steps: Sequence[Change], tree: Path, result: Result) -> None:
    """Run each patch's tests without and with its code.

    Importing vLLM is most of a run. The code without a patch is the code with the
    one before it, so one run serves both where their tests don't meet.
    """
    git = Git(tree)
    for before, step in pairwise([None, *steps, None]):
        due = before.tests() if before else []
        outcomes: Outcomes = {}
        if step and not step.tests():
            result.failures.append(f"{step.name}: adds no test")
        elif step:
            shared = due if before and _leaves_alone(step, before) else []
            ran = _check_without(step, shared, result)
            outcomes = ran if shared else {}
        if before and due:
            where = f"{before.name}, in the series"
            if any(_outcomes_of(test, outcomes) != {PASSED} for test in due):
                print(f"\n##### {where}")
                git("reset", "--quiet", "--hard", before.new)
                outcomes = _run(tree, due)
            _require_passes(where, before, outcomes, result)


def _check_without(step: Change, other_tests: list[str], result: Result) -> Outcomes:
    git = step.git
    print(f"\n##### {step.name}, without its code (failures are expected)")
    git("reset", "--quiet", "--hard", step.new)
    if code := [path for path in step.files() if not path.startswith("tests/")]:
        git("restore", "--source=HEAD^", "--staged", "--worktree", "--", *code)
    outcomes = _run(git.cwd, [*other_tests, *step.tests()])
    failing = [test for test in step.tests() if FAILED in _outcomes_of(test, outcomes)]
    result.check(failing, f"{step.name}: its tests all pass without its code")
    for test in step.tests():
        print(f"{'fails' if test in failing else 'holds'} without {step.name}: {test}")
    return outcomes


def _check_alone(pin: Pin, needed: list[Patch], step: Change, result: Result) -> None:
    tree = step.git.cwd
    where = f"{needed[-1].name}, with only what it requires"
    print(f"\n##### {where}")
    try:
        lay_down(pin, tree, needed)
    except KvpatchError as error:
        result.failures.append(f"{where}: {error}")
    else:
        _require_passes(where, step, _run(tree, step.tests()), result)


def _require_passes(
    where: str, step: Change, outcomes: Outcomes, result: Result
) -> None:
    for test in step.tests():
        its = _outcomes_of(test, outcomes)
        if its == {SKIPPED} and test in step.earlier_tests():
            print(f"upstream's marks skip {test} here")
            continue
        state = "fails" if FAILED in its else "did not run"
        result.check(PASSED in its and FAILED not in its, f"{where}: {test} {state}")


def _run(tree: Path, tests: list[str]) -> Outcomes:
    files = dict.fromkeys(test.partition("::")[0] for test in tests)
    # Python takes bytecode as current if its source has the same size and second.
    next_second = time.monotonic() + 1.1
    ran = pytests.upstream(tree, files, keep=lambda test: function_of(test) in tests)
    time.sleep(max(next_second - time.monotonic(), 0))
    return ran


def _outcomes_of(test: str, outcomes: Outcomes) -> set[str]:
    """Return the outcomes of a function's cases, and of collecting its file."""
    ids = (test, test.partition("::")[0], WHOLE_RUN)
    return {outcome for case, outcome in outcomes.items() if function_of(case) in ids}
