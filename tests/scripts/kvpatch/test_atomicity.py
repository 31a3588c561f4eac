"""Kills, full disks, read-only folders and runs that overlap."""

import ctypes
import errno
import itertools
import json
import os
import py_compile
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
from tiny_vllm import PATCHED, git, holds, snapshot

from kvpatch.cli import main
from kvpatch.errors import Exit
from kvpatch.files import locked

FAULT_NOT_REACHED = 99
RESULT = {path: PATCHED[path] for path in ("vllm/core.py", "vllm/fine/__init__.py")}


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def terminate():
    signal.raise_signal(signal.SIGTERM)


def run_with_fault(args, root, fault, step):
    """Run kvpatch in a child that meets `fault` at its `step`th write under `root`.

    Writes are renames, removals and git's move of the branch. Whatever else
    kvpatch does to a tree only prepares one of those.
    """
    steps = itertools.count()

    def writes(event, details):
        if event == "subprocess.Popen":
            return "update-ref" in details[1]
        if event not in ("os.rename", "os.remove"):
            return False
        path = Path(details[event == "os.rename"])
        return root in path.parents and "-tmp" not in str(path.relative_to(root))

    def hook(event, details):
        if writes(event, details) and next(steps) == step:
            fault()

    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    result = 70
    try:
        sys.addaudithook(hook)
        result = main([*args, str(root)])
        if next(steps) <= step:
            result = FAULT_NOT_REACHED
    finally:
        os._exit(result)


def faulty_runs(command, root, fault):
    """Yield the exit code of a run for each point of failure, each on a fresh tree."""
    pristine = shutil.copytree(root, root.with_name("pristine"))
    for step in itertools.count():
        result = run_with_fault([command], root, fault, step)
        if result == FAULT_NOT_REACHED:
            assert step >= 2
            return
        yield result
        shutil.rmtree(root)
        shutil.copytree(pristine, root)


@pytest.fixture(params=["site", "fork"])
def root(request, patches):
    """An install or a checkout, and two patches that replace and add files."""
    (patches / "series").write_text("fix-core\nfeature\n")
    root = request.getfixturevalue(request.param)
    if request.param == "site":
        py_compile.compile(root / "vllm/core.py")
    return root


def sources(root):
    """The tree without bytecode, which a kill may cost."""
    return {k: v for k, v in snapshot(root).items() if not k.endswith(".pyc")}


def assert_clean(root):
    if (root / ".git").exists():
        assert git(root, "status", "-s") == ""


@pytest.mark.parametrize("command", ["apply", "revert"])
def test_after_a_kill_at_any_point_the_next_run_puts_it_right(kvpatch, root, command):
    stock = sources(root)
    if command == "revert":
        kvpatch("apply", root)
    for result in faulty_runs(command, root, kill):
        assert result == -signal.SIGKILL
        twin = shutil.copytree(root, root.with_name("twin"))
        assert kvpatch("revert", twin).code == Exit.OK
        assert sources(twin) == stock
        assert_clean(twin)
        shutil.rmtree(twin)

        assert kvpatch("apply", root).code == Exit.OK
        assert holds(root, RESULT)
        assert_clean(root)
        if root.name == "site":  # Its backups must still be the originals.
            assert kvpatch("revert", root).code == Exit.OK
            assert sources(root) == stock


@pytest.mark.parametrize("command", ["apply", "revert"])
def test_a_failed_write_at_any_point_leaves_all_or_nothing(kvpatch, root, command):
    stock = snapshot(root)
    if command == "revert":
        kvpatch("apply", root)
    before = snapshot(root)
    for result in faulty_runs(command, root, fill_disk):
        assert_clean(root)
        if result != Exit.OK:
            assert result == Exit.ENVIRONMENT
            assert snapshot(root) == before
        elif command == "apply":
            assert holds(root, RESULT)
        else:
            assert snapshot(root).items() >= stock.items()


def test_sigterm_rolls_back(site):
    before = snapshot(site)
    assert run_with_fault(["apply"], site, terminate, 4) == Exit.INTERRUPTED
    assert snapshot(site) == before


def test_status_never_calls_a_killed_apply_complete(kvpatch, site):
    run_with_fault(["apply"], site, kill, 4)
    assert not holds(site, {"vllm/pool.py": PATCHED["vllm/pool.py"]})
    run = kvpatch("status", site, "--json")
    assert run.code == Exit.DIFFERS
    assert run.json["interrupted"]


def test_a_real_write_error_leaves_the_tree_as_it_was(spawn, site):
    (site / "vllm/__pycache__").mkdir()
    (site / "vllm/__pycache__/pool.cpython-311.pyc").write_bytes(bytes(1 << 17))
    before = snapshot(site)
    limit = (1 << 16,) * 2
    process = spawn(
        "apply",
        site,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    )
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == Exit.ENVIRONMENT
    assert os.strerror(errno.EFBIG) in line
    assert snapshot(site) == before


def obey_file_modes():
    """Make root, too, respect a read-only folder."""
    pr_capbset_drop, cap_dac_override = 24, 1
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override, 0, 0, 0) == 0


def test_a_read_only_tree_can_be_read_and_is_refused(spawn, root):
    (root / "vllm").chmod(0o555)
    before = snapshot(root)
    status = spawn("status", root, preexec_fn=obey_file_modes)
    assert status.communicate()[0].count("absent") == 2
    apply = spawn("apply", root, preexec_fn=obey_file_modes)
    (line,) = apply.communicate()[1].splitlines()
    assert apply.returncode == Exit.ENVIRONMENT
    assert "read-only" in line
    assert snapshot(root) == before
    (root / "vllm").chmod(0o755)


def test_runs_at_once_take_turns(spawn, root):
    before = snapshot(root)
    with locked(root / "vllm"):
        runs = [spawn("apply", root, "--json") for _ in range(2)]
        for run in runs:
            assert "waiting" in run.stderr.readline()
        assert snapshot(root) == before
    applied = [json.loads(run.communicate()[0])["applied"] for run in runs]
    assert sorted(applied) == [[], ["fix-core", "feature"]]
    assert holds(root, RESULT)
    assert_clean(root)
