"""The import names that 0.1.0 released."""

import subprocess
import sys
from importlib import import_module

import pytest
from kvpatch.sandbox import changed_files, files_at, sandbox
from tiny_vllm import ROOT, STOCK, git

from kvpatch import interpreter
from kvpatch.moved import NEW_NAMES
from kvpatch.pins import get_pin
from kvpatch.series import read_series


@pytest.mark.parametrize("old, new", NEW_NAMES.items())
def test_an_old_name_gives_the_same_module(old, new):
    assert import_module(old) is import_module(new)


def test_an_old_name_still_runs():
    command = [sys.executable, "-m", "kvpatch.releases", "--help"]
    assert b"--python" in subprocess.check_output(command, cwd=ROOT / "scripts")


def test_an_old_name_imports_where_probes_run():
    function = "kvpatch.probes.registry.require"
    command = interpreter.command(sys.executable, function, "yes", "")
    command[2] += "import kvpatch.probes.engine"
    subprocess.run(command, check=True)


def test_a_sandboxs_trees_are_gits(home, fork):
    series = read_series(get_pin())
    release = git(fork, "rev-parse", "HEAD^{tree}").strip()
    with sandbox(get_pin(), series, fork / ".git/objects") as box:
        assert box.store(files_at(box.git, release, list(STOCK))) == release
    with sandbox(get_pin(), series, fork / ".git/objects") as box:
        tree = release
        for patch in series:
            tree = box.attempt(tree, patch).tree
        changes = box.changes(release, tree)
        assert changes == changed_files(box.git, release, tree)
        assert list(changes) == box.paths(*series)
        assert box.attempt(tree, series[0]).tree is None
        for patch in reversed(series):
            tree = box.attempt(tree, patch, reverse=True).tree
        assert tree == release
