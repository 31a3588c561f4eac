"""Chooses the vLLM tree that the suites run against, and checks the import."""

import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from rig import environment, overlay
from rig.paths import ROOT


def chosen_tree():
    """KVPATCH_TREE, else the first vLLM on PYTHONPATH, else the main pin."""
    if named := os.environ.get(overlay.TREE_VARIABLE):
        return Path(named).resolve()
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if entry and Path(entry, "vllm").is_dir():
            return Path(entry, "vllm").resolve().parent
    return (ROOT / "vllm").resolve().parent


TREE = chosen_tree()
environment.activate(TREE)


def pytest_report_header():
    return f"vLLM tree: {TREE}"


@pytest.fixture(scope="session")
def tree():
    return TREE


@pytest.fixture(scope="session", autouse=True)
def imported_the_chosen_tree():
    overlay.assert_tree()
    yield
    overlay.assert_tree()
