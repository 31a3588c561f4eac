"""The comparison of upstream's tests, stock against patched, misses no loss."""

import pytest

from rig.checks.importers import reached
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


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import vllm.core.pool as pool", True),
        ("from vllm.core.pool import Pool", True),
        ("from vllm.core import (\n    other,  # Unchanged.\n    pool,\n)", True),
        ("def test():\n    from vllm.core.pool import Pool", True),
        ("patch('vllm.core.pool.Pool.free')", True),
        ("from vllm import Pool\nPool.__new__(Pool)", True),
        ("import vllm\nMock(spec=vllm.Pool)", True),
        ("from .outer import make", True),
        ("from tests.unit import inner", True),
        ("from tests.utils import Server", False),
        ("from vllm.core.pool_stats import Stats", False),
        ("from vllm.core import other  # Not pool.", False),
    ],
)
def test_the_files_that_a_change_reaches_are_found(source, found, tmp_path):
    files = {
        "vllm/core/pool.py": "class Pool: ...",
        "tests/utils.py": "import vllm.core.pool",
        "tests/unit/inner.py": "import vllm.core.pool",
        "tests/unit/outer.py": "from .inner import make",
        "tests/unit/test_it.py": source,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    changed = ["vllm/core/pool.py", "vllm/core/added.py"]
    assert reached(tmp_path, changed) == ["tests/unit/test_it.py"] * found
