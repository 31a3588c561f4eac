"""Chooses the vLLM tree that the suites run against, and checks the import."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from kvpatch.pins import all_pins, get_pin
from kvpatch.series import all_names, read_series
from rig import environment, overlay, trees
from rig.paths import ROOT

LIBRARIES = "torch", "transformers"
NEED_VLLM = [ROOT / "tests/scheduler", ROOT / "tests/engine"]
# The tests that the series adds run inside vLLM's tree.
collect_ignore = ["v1"]


def chosen_tree():
    """KVPATCH_TREE, else the first vLLM on PYTHONPATH, else the main pin."""
    if named := os.environ.get(overlay.TREE_VARIABLE):
        return Path(named).resolve()
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if entry and Path(entry, "vllm/__init__.py").exists():
            return Path(entry).resolve()
    return get_pin().work_tree


TREE = chosen_tree()
USERS_ENVIRONMENT = dict(os.environ)
HAS_VLLM = (TREE / "vllm/__init__.py").exists() and all(map(find_spec, LIBRARIES))
if HAS_VLLM:
    environment.activate(TREE)


def pytest_ignore_collect(collection_path):
    if collection_path in NEED_VLLM and not HAS_VLLM:
        return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """kvpatch's tests start interpreters that must find vLLM as a user's would."""
    if not item.path.is_relative_to(ROOT / "tests" / "scripts"):
        return (yield)
    with mock.patch.dict(os.environ, USERS_ENVIRONMENT, clear=True):
        return (yield)


def is_for_the_rig(item):
    marks = {mark.name for mark in item.iter_markers()}
    return "tree" in item.fixturenames or marks & {"needs_vllm", "slow"}


def pytest_collection_modifyitems(items):
    """A test marked `patch(NAME)` belongs to the pins whose series has that patch."""
    if not HAS_VLLM:
        items[:] = [item for item in items if not is_for_the_rig(item)]
    marks = {item: mark for item in items if (mark := item.get_closest_marker("patch"))}
    if not marks:
        return
    series = {pin: all_names(read_series(pin)) for pin in all_pins()}
    names = {mark.args[0] for mark in marks.values()}
    if unknown := names.difference(*series.values()):
        raise pytest.UsageError(f"no series has the patch {min(unknown)}")
    ours = series[trees.pin_of(TREE)]
    items[:] = [i for i in items if i not in marks or marks[i].args[0] in ours]


def pytest_report_header():
    return f"vLLM tree: {TREE if HAS_VLLM else 'none'}"


def pytest_terminal_summary(terminalreporter):
    if not HAS_VLLM:
        terminalreporter.write_line(
            "Only the quick tests that need no vLLM ran. `scripts/test` sets vLLM up "
            "and runs the rest; add --all for the slow ones."
        )


@pytest.fixture(scope="session")
def tree():
    return TREE


@pytest.fixture
def users_environment():
    """The variables that pytest started with: under `scripts/test`, the rig's too."""
    return USERS_ENVIRONMENT


def pytest_sessionfinish():
    if HAS_VLLM:
        overlay.assert_tree()
