"""What an older kvpatch patched upgrades and reverts. The releases run from history."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from functools import partial

import pytest
from tiny_vllm import ROOT, commit, holds, lines, snapshot
from tiny_vllm import STOCK as TINY

from kvpatch.cli import main
from kvpatch.contents import files_at
from kvpatch.errors import Exit
from kvpatch.git import Git
from kvpatch.installer.sandbox import sandbox
from kvpatch.pins import get_pin
from kvpatch.series import all_names, parse_patch, read_series
from kvpatch.stock import STOCK, stock_repo

RELEASES = {"0.1.0": "3c38092", "0.2.0": "3c4b18c", "0.3.0": "9254e73"}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Each release's kvpatch and patches."""
    folder, git = tmp_path_factory.mktemp("released"), Git(ROOT, isolated=False)
    for release, tip in RELEASES.items():
        if not git.resolve(f"{tip}^{{commit}}"):
            pytest.skip("this clone lacks the history: git fetch --unshallow")
        archive = git.raw("archive", tip, "scripts/kvpatch", "patches")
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
    with sandbox(pin) as box:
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


def run_new(*args):
    return main([str(arg) for arg in args])


@pytest.mark.needs_vllm
@pytest.mark.parametrize(
    "release, version, options",
    [
        ("0.1.0", "0.28.0", []),
        ("0.2.0", "0.35.0", []),
        ("0.3.0", "0.35.0", []),
        *(slow("0.3.0", f"0.{minor}.0", []) for minor in range(28, 35)),
        slow("0.2.0", "0.35.0", ["--fixes"]),
        slow("0.2.0", "0.32.0", []),
        slow("0.2.0", "0.28.0", []),
        slow("0.1.0", "0.35.0", []),
    ],
)
def test_an_install(released, tmp_path, release, version, options):
    stock = tmp_path / "stock"
    names = lay_down(stock, version, released / release)
    assert names <= all_names(read_series(get_pin(version))), "a released name is gone"
    old, fresh = (shutil.copytree(stock, tmp_path / name) for name in ("old", "fresh"))
    run_old(released / release, "apply", old, *options)
    upgraded = shutil.copytree(old, tmp_path / "upgraded")

    assert run_new("apply", upgraded, *options) == Exit.OK
    assert run_new("apply", fresh, *options) == Exit.OK
    assert contents(upgraded) == contents(fresh)
    for module in [*upgraded.glob("vllm/v1/core/**/*.py")]:  # As a server leaves them.
        if not (stock / module.relative_to(upgraded)).parent.exists():
            cached = module.parent / f"__pycache__/{module.stem}.cpython-312.pyc"
            cached.parent.mkdir(exist_ok=True)
            cached.touch()
    for root in (old, upgraded):
        assert run_new("revert", root) == Exit.OK
        assert snapshot(root) == snapshot(stock)


@pytest.mark.slow
@pytest.mark.needs_vllm
@pytest.mark.parametrize(
    "release, version, place",
    [
        ("0.3.0", "0.35.0", "on top"),
        ("0.3.0", "0.35.0", "in a clone"),
        ("0.3.0", "0.32.0", "pushed"),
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

    if run_new("apply", root) != Exit.OK:
        assert "`kvpatch revert" in capsys.readouterr().err
    else:
        assert run_new("status", root) == Exit.OK
    assert run_new("revert", root) == Exit.OK
    assert snapshot(root) == stock
    if place == "on top":
        assert run_new("apply", root) == Exit.OK
        assert run_new("status", root) == Exit.OK


def rewrite_fix_pool(patches):
    """Give it another name, subject and text, as a new version of the series may."""
    text = (patches / "fix-pool.patch").read_text().replace("+b10 = 1", "+b10 = 3")
    text = text.replace("old-pool", "fix-pool").replace("Mend", "Redo")
    (patches / "new-pool.patch").write_text(text)
    (patches / "series").write_text("fix-core\nnew-pool\nfeature\n")


def test_an_installs_patch_gives_way_to_its_heir(kvpatch, states, site, patches):
    kvpatch("apply", site, "--only", "fix-pool")
    rewrite_fix_pool(patches)
    run = kvpatch("revert", site, "--only", "fix-pool")
    run.refused(Exit.CONFLICT, "older series")
    kvpatch(*run.advice("kvpatch apply")[1:])
    assert states(site) == ["absent", "applied", "absent"]
    kvpatch("apply", site, "--only", "fix-core")
    assert states(site) == ["applied", "applied", "absent"]
    assert kvpatch("revert", site, "--only", "fix-pool").code == Exit.OK
    assert states(site) == ["applied", "absent", "absent"]


def test_an_upgrade_keeps_a_split_off_fix_and_adds_no_feature(
    kvpatch, states, site, patches
):
    kvpatch("apply", site, "--only", "fix-pool")
    for name, old, new in [
        ("fix-pool", "+b10 = 1", "+b10 = 3"),
        ("fix-core", "Pending", "Pending\nReplaces: fix-pool"),
        ("feature", "old-both", "fix-pool"),
    ]:
        path = patches / f"{name}.patch"
        path.write_text(path.read_text().replace(old, new))
    kvpatch("apply", site, "--only", "fix-pool")
    assert states(site) == ["applied", "applied", "absent"]


@pytest.mark.parametrize("place", ["on top", "buried", "in a clone"])
def test_a_checkout_reverts_an_older_series_first(kvpatch, fork, patches, place):
    kvpatch("apply", fork)
    if place == "buried":
        commit(fork, "Mine", {"mine.txt": "1\n"})
    if place == "in a clone":
        shutil.rmtree(fork / ".git/kvpatch")
    rewrite_fix_pool(patches)
    run = kvpatch("apply", fork, "--what-fits")
    run.refused(Exit.CONFLICT, "another series")
    revert = run.advice("kvpatch revert")[1:]
    assert len(kvpatch(*revert, "--json").json["reverted"]) == 3
    assert holds(fork, TINY)
    assert kvpatch("apply", fork).code == Exit.OK
    assert holds(fork, {"vllm/pool.py": lines("b", b10=3)})


def test_a_patch_that_was_only_renamed_is_recorded_anew(kvpatch, site, patches):
    kvpatch("apply", site)
    (patches / "fix-pool.patch").rename(patches / "new-pool.patch")
    (patches / "series").write_text("fix-core\nnew-pool\nfeature\n")
    assert kvpatch("apply", site, "--json").json["files"] == []
    assert kvpatch("revert", site, "--only", "new-pool").code == Exit.OK
    assert holds(site, {"vllm/pool.py": TINY["vllm/pool.py"]})
