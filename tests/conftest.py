"""Chooses the vLLM tree that the suites run against, and checks the import."""

import os
import sys
from pathlib import Path
from unittest import mock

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
USERS_ENVIRONMENT = dict(os.environ)
environment.activate(TREE)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """kvpatch's tests start interpreters that must find vLLM as a user's would."""
    if not item.path.is_relative_to(ROOT / "tests" / "scripts"):
        return (yield)
    with mock.patch.dict(os.environ, USERS_ENVIRONMENT, clear=True):
        return (yield)


def pytest_report_header():
    return f"vLLM tree: {TREE}"


@pytest.fixture(scope="session")
def tree():
    return TREE


def pytest_sessionfinish():
    overlay.assert_tree()
