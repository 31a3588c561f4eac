"""A newer kvpatch, on trees that an older one patched.

released/ holds, for each pin of 0.1.0, the record that its `apply` wrote and the
difference that it made to vllm/.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from tiny_vllm import STOCK as TINY
from tiny_vllm import commit, holds, lines, snapshot

from kvpatch.cli import main
from kvpatch.contents import files_at
from kvpatch.errors import Exit
from kvpatch.git import Git
from kvpatch.installer.sandbox import sandbox
from kvpatch.pins import get_pin
from kvpatch.series import all_names, read_series
from kvpatch.stock import STOCK, stock_repo

RELEASED = Path(__file__).with_name("released")


def contents(root):
    files = snapshot(root).items()
    return {path: data for path, (_, data) in files if data and ".kvpatch" not in path}


@pytest.mark.parametrize("version", ["0.35.0", "0.28.0"])
def test_an_install_that_0_1_0_patched(tmp_path, version):
    pin = get_pin(version)
    series = read_series(pin)
    record = json.loads((RELEASED / f"{version}-record.json").read_text())
    assert set(record["patches"]) <= all_names(series), "a released name is gone"
    with sandbox(pin, series) as box:
        paths = [*box.paths(*series, code_only=True), *record["files"]]
    paths += ["vllm/__init__.py", "vllm/_version.py"]
    stock, old = tmp_path / "stock", tmp_path / "old"
    for path, file in files_at(Git(stock_repo(pin)), STOCK, paths).items():
        copies = [stock / path, old / path]
        if path in record["files"]:
            copies.append(old / f"vllm/.kvpatch/originals/{path[5:]}.orig")
        for copy in copies if file else ():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.data)
    diff = gzip.decompress((RELEASED / f"{version}.diff.gz").read_bytes())
    Git(old)("apply", "--unidiff-zero", stdin=diff)
    shutil.copy(RELEASED / f"{version}-record.json", old / "vllm/.kvpatch/record.json")
    upgraded = shutil.copytree(old, tmp_path / "upgraded")
    fresh = shutil.copytree(stock, tmp_path / "fresh")

    assert main(["apply", str(upgraded)]) == main(["apply", str(fresh)]) == Exit.OK
    assert contents(upgraded) == contents(fresh)
    for root in (old, upgraded):
        assert main(["revert", str(root)]) == Exit.OK
        assert contents(root) == contents(stock)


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
