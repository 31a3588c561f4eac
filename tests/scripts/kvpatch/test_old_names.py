"""The import names that 0.1.0 released."""

import subprocess
import sys
from importlib import import_module

import pytest
from tiny_vllm import ROOT

from kvpatch.moved import NEW_NAMES


@pytest.mark.parametrize("old, new", NEW_NAMES.items())
def test_an_old_name_gives_the_same_module(old, new):
    assert import_module(old) is import_module(new)


def test_an_old_name_still_runs():
    command = [sys.executable, "-m", "kvpatch.releases", "--help"]
    assert b"--python" in subprocess.check_output(command, cwd=ROOT / "scripts")
