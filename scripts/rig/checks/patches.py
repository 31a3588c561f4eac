"""Each patch's own tests fail without its code, and pass wherever it is taken."""

import time
from collections.abc import Sequence
from pathlib import Path

from kvpatch.errors import KvpatchError
from kvpatch.files import locked
from kvpatch.git import Git, complaint
from kvpatch.pins import Pin
from kvpatch.series import Patch, closure, read_series
from kvpatch.stock import STOCK, lay_down
from rig.checks import pytests
from rig.checks.changes import Change, function_of
from rig.checks.jobs import Result
from rig.checks.pytests import FAILED, PASSED, WHOLE_RUN, Outcomes
from rig.paths import SCRATCH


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
        tests = {
            patch.name: _check_in_series(patch.name, commit, tree, result)
            for patch, commit in zip(series, commits, strict=True)
            if patch in chosen
        }
        for patch in chosen:
            needed = closure(series, [patch])
            if tests[patch.name] and needed != _prefix(series, patch):
                _check_alone(pin, needed, tests[patch.name], tree, result)
    result.notes.insert(0, f"{len(chosen)} patches")
    return result


def _prefix(series: list[Patch], patch: Patch) -> list[Patch]:
    return series[: series.index(patch) + 1]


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


def _check_in_series(name: str, commit: str, tree: Path, result: Result) -> list[str]:
    """Run a patch's tests without and with its code, and return their ids."""
    git = Git(tree)
    git("reset", "--quiet", "--hard", commit)
    change = Change(git, "HEAD^", "HEAD")
    tests = change.tests()
    if not tests:
        result.failures.append(f"{name}: adds no test")
        return []

    print(f"\n##### {name}, without its code (failures are expected)")
    if code := [path for path in change.files() if not path.startswith("tests/")]:
        git("restore", "--source=HEAD^", "--staged", "--worktree", "--", *code)
    without = _run(tree, tests)
    git("reset", "--quiet", "--hard")
    failing = [test for test in tests if FAILED in _outcomes_of(test, without)]
    result.check(failing, f"{name}: its tests all pass without its code")
    for test in tests:
        print(f"{'fails' if test in failing else 'holds'} without {name}: {test}")

    print(f"\n##### {name}, in the series")
    _require_passes(f"{name}, in the series", tests, tree, result)
    return tests


def _check_alone(
    pin: Pin, needed: list[Patch], tests: list[str], tree: Path, result: Result
) -> None:
    where = f"{needed[-1].name}, with only what it requires"
    print(f"\n##### {where}")
    try:
        lay_down(pin, tree, needed)
    except KvpatchError as error:
        result.failures.append(f"{where}: {error}")
    else:
        _require_passes(where, tests, tree, result)


def _require_passes(where: str, tests: list[str], tree: Path, result: Result) -> None:
    outcomes = _run(tree, tests)
    for test in tests:
        its = _outcomes_of(test, outcomes)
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
