"""What each released kvpatch, run from the history, patched upgrades and reverts."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from functools import partial

import pytest
from tiny_vllm import ROOT, snapshot

from kvpatch.cli import main
from kvpatch.contents import files_at
from kvpatch.errors import Exit
from kvpatch.git import Git
from kvpatch.installer.sandbox import sandbox
from kvpatch.pins import get_pin
from kvpatch.series import all_names, parse_patch, read_series
from kvpatch.stock import STOCK, stock_repo

RELEASES = {"0.1.0": "3c38092", "0.2.0": "3c4b18c"}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Each release's kvpatch and patches."""
    folder, git = tmp_path_factory.mktemp("released"), Git(ROOT, isolated=False)
    for release, commit in RELEASES.items():
        if not git.resolve(f"{commit}^{{commit}}"):
            pytest.skip("this clone lacks the history: git fetch --unshallow")
        archive = git.raw("archive", commit, "scripts/kvpatch", "patches")
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder / release, filter="data")
    return folder


def run_old(folder, *args):
    command = [sys.executable, "-m", "kvpatch", *map(str, args), "--json"]
    env = os.environ | {"PYTHONPATH": "", "KVPATCH_PATCHES": str(folder / "patches")}
    return json.loads(subprocess.check_output(command, cwd=folder / "scripts", env=env))


def lay_down(root, version, old):
    """Write the files that either series touches, and return the old names."""
    pin, listed = get_pin(version), run_old(old, "list", "--pin", version)["patches"]
    files = [old / patch["file"] for patch in listed]
    patches = [*read_series(pin), *(parse_patch(f, f.read_bytes()) for f in files)]
    with sandbox(pin, patches) as box:
        paths = [*box.paths(*patches), "vllm/__init__.py", "vllm/_version.py"]
    for path, file in files_at(Git(stock_repo(pin)), STOCK, paths).items():
        if file:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(file.data)
    return {patch["name"] for patch in listed}


def contents(root):
    return {
        path: entry for path, entry in snapshot(root).items() if ".kvpatch" not in path
    }


def kvpatch(*args):
    return main([str(arg) for arg in args])


@pytest.mark.parametrize(
    "release, version, options",
    [
        ("0.2.0", "0.35.0", []),
        slow("0.2.0", "0.35.0", ["--fixes"]),
        slow("0.2.0", "0.32.0", []),
        slow("0.2.0", "0.28.0", []),
        slow("0.1.0", "0.35.0", []),
        slow("0.1.0", "0.28.0", []),
    ],
)
def test_an_install(released, tmp_path, release, version, options):
    stock = tmp_path / "stock"
    names = lay_down(stock, version, released / release)
    assert names <= all_names(read_series(get_pin(version))), "a released name is gone"
    old, fresh = (shutil.copytree(stock, tmp_path / name) for name in ("old", "fresh"))
    run_old(released / release, "apply", old, *options)
    upgraded = shutil.copytree(old, tmp_path / "upgraded")

    assert kvpatch("apply", upgraded, *options) == Exit.OK
    assert kvpatch("apply", fresh, *options) == Exit.OK
    assert contents(upgraded) == contents(fresh)
    for module in [*upgraded.glob("vllm/v1/core/**/*.py")]:  # As a server leaves them.
        if not (stock / module.relative_to(upgraded)).parent.exists():
            cached = module.parent / f"__pycache__/{module.stem}.cpython-312.pyc"
            cached.parent.mkdir(exist_ok=True)
            cached.touch()
    for root in (old, upgraded):
        assert kvpatch("revert", root) == Exit.OK
        assert snapshot(root) == snapshot(stock)


@pytest.mark.slow
@pytest.mark.parametrize(
    "release, version, place",
    [
        ("0.2.0", "0.35.0", "on top"),
        ("0.2.0", "0.35.0", "pushed"),
        ("0.2.0", "0.35.0", "in a clone"),
        ("0.2.0", "0.28.0", "in a clone"),
        ("0.1.0", "0.35.0", "on top"),
        ("0.1.0", "0.35.0", "in a clone"),
        ("0.1.0", "0.28.0", "pushed"),
    ],
)
def test_a_checkout(released, tmp_path, capsys, release, version, place):
    root = tmp_path / "fork"
    lay_down(root, version, released / release)
    git, stock = Git(root), snapshot(root)
    git("init", "--quiet")
    git("add", "--all")
    git("commit", "--quiet", "--author=User <u@example.invalid>", "-m", "Release")
    git("tag", f"v{version}")
    run_old(released / release, "apply", root)
    if place == "pushed":
        git("update-ref", "refs/remotes/origin/main", "HEAD")
    if place == "in a clone":
        shutil.rmtree(root / ".git/kvpatch")

    if kvpatch("apply", root) != Exit.OK:
        assert "`kvpatch revert" in capsys.readouterr().err
    else:
        assert kvpatch("status", root) == Exit.OK
    assert kvpatch("revert", root) == Exit.OK
    assert snapshot(root) == stock
    if place == "on top":
        assert kvpatch("apply", root) == Exit.OK
        assert kvpatch("status", root) == Exit.OK
