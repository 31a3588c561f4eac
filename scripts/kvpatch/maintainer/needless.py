"""Which patches a new release has no need of."""

import tempfile
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from xml.etree import ElementTree

from kvpatch.check.probes.registry import Result
from kvpatch.check.run import Finding
from kvpatch.errors import note
from kvpatch.git import Git
from kvpatch.maintainer.changes import Change
from kvpatch.maintainer.rebase import fetch_stock
from kvpatch.maintainer.work import scripts_test
from kvpatch.pins import Pin
from kvpatch.series import Patch, closure, read_series
from kvpatch.stock import commit_series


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
