"""Start a new pin from an existing series, and find the patches that it can drop."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from xml.etree import ElementTree

from kvpatch.check.probes.registry import Result
from kvpatch.check.run import Finding
from kvpatch.errors import Conflict, Unavailable, UsageError, note
from kvpatch.fetch import fetch_release, sha256_of
from kvpatch.files import locked, read_lines, replace_file
from kvpatch.git import Git, complaint
from kvpatch.maintainer.changes import Change
from kvpatch.maintainer.work import scripts_test
from kvpatch.pins import Pin, all_pins
from kvpatch.series import Patch, closure, read_series, split_name
from kvpatch.stock import BRANCH, STOCK, commit_series, open_tree, stock_repo


@dataclass(frozen=True)
class Rebase:
    stopped_at: str | None
    """The patch that is in conflict, if the rebase is waiting."""
    conflicts: list[str]
    dropped: list[str]
    """The patches so far that git dropped: the release has their very change."""


def start_pin(old: Pin, version: str, sha256: str | None = None) -> Pin:
    """Add a pin with no patches yet, and lay down its tree as stock."""
    version = version.removeprefix("v")
    if not re.fullmatch(r"\d[\w.]*", version):
        raise UsageError(f"{version!r} is no version: write it as 0.36.0")
    new = replace(old, version=version, folder=old.folder.with_name(f"v{version}"))
    tree = new.work_tree
    if read_series(new):
        raise UsageError(f"{new.folder} already has a series: edit it in {tree}")
    listed = next((pin for pin in all_pins() if pin.version == version), None)
    sdist = fetch_release(version, listed.sha256 if listed else sha256)
    new = listed or replace(new, sha256=sha256_of(sdist))
    tree.parent.mkdir(exist_ok=True)
    with locked(tree.parent):
        git = open_tree(new, tree)
        moved = git.resolve("HEAD") != git.resolve(STOCK)
        if moved or git.operation() or git.edited_files():
            raise Conflict(
                f"{tree} has work in it: finish that and run `kvpatch export --pin "
                f"{version}`, or delete the folder to start again"
            )
        new.folder.mkdir(exist_ok=True)
        if not listed:
            table = new.folder.with_name("pins")
            rows = [*read_lines(table), f"{version}  {new.sha256}  {new.tier.value}"]
            replace_file(table, "".join(f"{row}\n" for row in rows).encode())
    return new


def fetch_stock(git: Git, pin: Pin) -> str:
    """Bring another pin's release into a tree's repository, and return its ref."""
    ref = f"refs/kvpatch/stock-{pin.version}"
    git("fetch", "--quiet", "--no-tags", stock_repo(pin), f"+{STOCK}:{ref}")
    return ref


def committed_names(git: Git) -> set[str | None]:
    messages = git.log("%B", f"{STOCK}..HEAD")
    return {split_name(message)[0] for message in messages}


def rebase_series(old: Pin, new: Pin) -> Rebase:
    """Run `git rebase` of the old pin's patches in the new pin's tree."""
    series = read_series(old)
    git = Git(new.work_tree)
    with locked(git.cwd.parent):
        base = fetch_stock(git, old)
        tip = commit_series(git, series, base)
        git("checkout", "--quiet", "-B", BRANCH, tip)
        result = git.attempt("rebase", "--merge", "--onto", STOCK, base)
        stopped_at = None
        if result.returncode:
            if not git.resolve("REBASE_HEAD"):
                raise Unavailable(
                    f"git rebase failed ({complaint(result)}): "
                    f"mend that, delete {git.cwd} and run again"
                )
            stopped_at = split_name(git.log("%B", "-1", "REBASE_HEAD")[0])[0]
        kept, conflicts = committed_names(git), git.unmerged_files()
    names = [patch.name for patch in series]
    done = names[: names.index(stopped_at)] if stopped_at else names
    return Rebase(stopped_at, conflicts, [name for name in done if name not in kept])


class Need(str, Enum):
    NEEDED = "needed"
    NEEDLESS = "no longer needed"
    TESTS_FAIL = "its probes pass, but its tests fail"
    UNKNOWN = "check can't tell"


def needs(old: Pin, new: Pin, findings: Sequence[Finding]) -> dict[str, Need]:
    """Judge each old patch by its probes, and if they find nothing, by its tests.

    The new pin's tree must be stock, and is left so.
    """
    series, verdicts = read_series(old), {}
    for patch in series:
        its = [f for f in findings if patch.names.intersection(f.probe.patches)]
        answered = [f for f in its if f.result is not Result.UNKNOWN]
        if not all(finding.as_patched for finding in answered):
            verdicts[patch.name] = Need.NEEDED
        elif not its or answered != its:
            verdicts[patch.name] = Need.UNKNOWN
        else:
            verdicts[patch.name] = _by_tests(old, new, closure(series, [patch]))
    return verdicts


def _by_tests(old: Pin, new: Pin, patches: Sequence[Patch]) -> Need:
    """Run the last patch's tests on the new release, with none of the patches' code."""
    note(f"running the tests of {patches[-1].name} on stock {new.version}")
    git = Git(new.work_tree)
    base = fetch_stock(git, old)
    tip = commit_series(git, patches, base)
    if not (tests := Change(git, f"{tip}^", tip).tests()):
        return Need.UNKNOWN
    try:
        for path in Change(git, base, tip).files():
            if path.startswith("tests/"):
                diff = git.raw("diff", "--full-index", base, tip, "--", path)
                if git.attempt("apply", "--3way", stdin=diff).returncode:
                    git("checkout", tip, "--", path)
        return _run(new, tests)
    finally:
        git("reset", "--quiet", "--hard")


def _run(pin: Pin, tests: Sequence[str]) -> Need:
    with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder:
        report = Path(folder, "report.xml")
        options = ["--pin", pin.version, "--upstream", "-q", f"--junitxml={report}"]
        scripts_test(*options, "--tb=line", *tests)
        cases = [*ElementTree.parse(report).iter("testcase")] if report.exists() else []
    marks = {mark.tag for case in cases for mark in case}
    if "failure" in marks:
        return Need.TESTS_FAIL
    return Need.UNKNOWN if marks & {"error", "skipped"} or not cases else Need.NEEDLESS
