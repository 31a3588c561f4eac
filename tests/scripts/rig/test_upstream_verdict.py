"""The comparison of upstream's tests, stock against patched, misses no loss."""

import pytest

from rig.checks.pytests import FAILED, PASSED, SKIPPED, WHOLE_RUN
from rig.checks.upstream import compare

TEST = "tests/test_a.py::test_a"
FINE = {"tests/test_b.py::test_b": PASSED}


@pytest.mark.parametrize(
    ("stock", "patched"),
    [
        ({TEST: PASSED}, {TEST: FAILED}),
        ({TEST: PASSED}, {TEST: SKIPPED}),
        ({TEST: PASSED}, {}),
        ({TEST: PASSED}, {"tests/test_a.py": FAILED}),
        ({TEST: SKIPPED}, {TEST: FAILED}),
        ({}, {TEST: FAILED}),
        ({WHOLE_RUN: FAILED}, {WHOLE_RUN: FAILED}),
    ],
    ids=["fails", "skips", "vanishes", "uncollected", "unskipped", "new", "crashes"],
)
def test_a_loss_fails(stock, patched):
    assert compare(stock, patched | FINE, edited=[]).failures


def test_an_empty_run_fails():
    assert compare({}, {}, edited=[]).failures


def test_a_failure_on_both_is_only_counted():
    result = compare({TEST: FAILED}, {TEST: FAILED} | FINE, edited=[])
    assert (result.passed, result.failures) == (1, [])
    assert result.notes == ["1 fail on stock too"]


def test_a_patch_may_replace_a_row_of_a_test_that_it_edits():
    stock = {f"{TEST}[refused]": PASSED}
    assert not compare(stock, {f"{TEST}[taken]": PASSED}, edited=[TEST]).failures
    assert compare(stock, {f"{TEST}[refused]": FAILED} | FINE, edited=[TEST]).failures
