"""No byte of a user's is lost, and the advice in each refusal leads out of it."""

import json
import os
import shutil
import subprocess

import pytest
from tiny_vllm import (
    NAMES,
    PATCHED,
    STOCK,
    code,
    commit,
    git,
    holds,
    install,
    lines,
    snapshot,
    write,
)

from kvpatch.errors import Exit

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
ORIGINALS = {path: STOCK[path] for path in ("vllm/core.py", "vllm/pool.py")}


@pytest.mark.parametrize("relisted", [False, True])
def test_a_new_version_string_does_not_cost_the_originals(kvpatch, site, relisted):
    kvpatch("apply", site)
    if relisted:
        install(site, version="1.0.0+acme")
    write(site, code(PATCHED) | {"vllm/_version.py": "__version__ = '1.0.0+acme'\n"})
    assert kvpatch("revert", site, "--json").json["reverted"] == NAMES
    assert holds(site, ORIGINALS)
    assert not (site / "vllm/fine").exists()


def test_a_repacked_wheel_still_reverts(kvpatch, site):
    kvpatch("apply", site)
    record = "vllm/.kvpatch/record.json"
    install(site, PATCHED | {record: (site / record).read_text()}, "1.0.0+acme")
    kvpatch("revert", site)
    assert holds(site, ORIGINALS)


def test_a_forced_revert_puts_no_old_file_into_a_new_release(kvpatch, site):
    kvpatch("apply", site)
    install(site, STOCK | {"vllm/core.py": "new = 1\n"}, "2.0.0")
    write(site, {"vllm/core.py": "new = 2\n"})
    kvpatch("revert", site, "--force")
    assert holds(site, {"vllm/core.py": "new = 2\n"})


def test_sources_unpacked_over_patched_ones(kvpatch, home):
    write(home / "sdist", STOCK)
    kvpatch("apply", "sdist")
    newer = STOCK | {"vllm/core.py": lines("a", a0=4)}
    write(home / "sdist", newer)
    kvpatch("revert", "sdist").refused(Exit.CONFLICT, "if vLLM was replaced, delete")
    shutil.rmtree(home / "sdist/vllm/.kvpatch")
    assert kvpatch("apply", "sdist").code == Exit.OK
    kvpatch("revert", "sdist")
    assert holds(home / "sdist", newer)


@pytest.mark.parametrize("left", ["FINE = True\n", "FINE = 'older'\n"])
def test_the_advice_for_a_damaged_record(kvpatch, states, site, left):
    kvpatch("apply", site)
    write(site, {"vllm/.kvpatch/record.json": "{", "vllm/fine/__init__.py": left})
    kvpatch("apply", site).refused(Exit.CONFLICT, "delete", "reinstall")
    shutil.rmtree(site / "vllm/.kvpatch")
    before = snapshot(install(site))
    assert states(site) == ["absent"] * 3
    assert kvpatch("apply", site).code == Exit.OK
    assert holds(site, code(PATCHED))
    assert kvpatch("apply", site, "--json").json["files"] == []
    assert kvpatch("revert", site).code == Exit.OK
    assert snapshot(site) == before


def test_the_advice_for_a_damaged_original(kvpatch, site):
    kvpatch("apply", site)
    (site / "vllm/.kvpatch/originals/pool.py.orig").unlink()
    kvpatch("revert", site).refused(Exit.CONFLICT, "reinstall")
    assert kvpatch("apply", install(site)).code == Exit.OK
    kvpatch("revert", site)
    assert holds(site, ORIGINALS)


@pytest.mark.parametrize(
    "field", [{"pin": 0.35}, {"patches": [[]]}, {"files": {"vllm/a.py": []}}]
)
def test_a_field_of_the_wrong_type_is_one_line(kvpatch, site, field):
    kvpatch("apply", site)
    path = site / "vllm/.kvpatch/record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | field))
    kvpatch("status", site).refused(Exit.CONFLICT, "damaged")


def test_the_advice_for_a_checkouts_damaged_record(kvpatch, fork):
    kvpatch("apply", fork)
    record = {"format": 1, "pins": {git(fork, "rev-parse", "HEAD"): 1.0}, "moving": []}
    write(fork, {".git/kvpatch/record.json": json.dumps(record)})
    kvpatch("revert", fork).refused(Exit.CONFLICT, "damaged: delete")
    shutil.rmtree(fork / ".git/kvpatch")
    assert kvpatch("revert", fork, "--json").json["reverted"] == NAMES
    assert holds(fork, STOCK)


@pytest.mark.parametrize("mark", ["--skip-worktree", "--assume-unchanged"])
def test_an_edit_that_git_overlooks_is_refused(kvpatch, states, fork, mark):
    git(fork, "update-index", mark, "vllm/pool.py", "vllm/core.py")
    edit = {"vllm/pool.py": lines("b", b10=9)}
    write(fork, edit)
    run = kvpatch("apply", fork)
    run.refused(Exit.CONFLICT, "vllm/pool.py", "stash")
    assert holds(fork, edit)
    assert states(fork)[1] == "conflicting"
    script = " ".join(run.advice("git update-index")) + " && git stash"
    subprocess.run(script, shell=True, cwd=fork, check=True)
    assert kvpatch("apply", fork).code == Exit.OK
    assert holds(fork, PATCHED)
    assert not git(fork, "ls-files", "-v", "vllm/core.py").startswith("H")


def test_a_sparse_checkout_stays_inside_its_cone(kvpatch, fork):
    git(fork, "update-index", "--refresh")
    git(fork, "sparse-checkout", "set", "--cone", "vllm")
    before = snapshot(fork)
    assert kvpatch("apply", fork).code == Exit.OK
    assert holds(fork, code(PATCHED))
    assert not (fork / "tests").exists()
    assert git(fork, "status", "-s") == ""
    assert git(fork, "show", "HEAD:tests/test_fine.py") == "assert True"
    assert kvpatch("revert", fork).code == Exit.OK
    assert snapshot(fork) == before


@pytest.mark.parametrize("phase", ["prepared", "committed"])
@pytest.mark.parametrize("victim", ["kvpatch", "its group"])
def test_sigterm_as_the_branch_moves(kvpatch, spawn, fork, phase, victim):
    pid = f"{'-' * (victim == 'its group')}$(cat ../pid)"
    hook = fork / ".git/hooks/reference-transaction"
    script = f'#!/bin/sh\n[ "$1" = {phase} ] && kill -TERM {pid} && sleep 0.2\nexit 0\n'
    write(hook.parent, {hook.name: script})
    hook.chmod(0o755)
    process = spawn("apply", fork, start_new_session=True)
    write(fork.parent, {"pid": str(process.pid)})
    process.communicate()
    assert process.returncode == Exit.INTERRUPTED
    hook.unlink()
    assert git(fork, "status", "-s") == ""
    assert kvpatch("apply", fork).code == Exit.OK
    assert holds(fork, PATCHED)
    assert kvpatch("revert", fork).code == Exit.OK


def test_a_branch_that_moved_without_its_files_is_put_right(kvpatch, fork):
    kvpatch("apply", fork)
    path = fork / ".git/kvpatch/record.json"
    moving = git(fork, "rev-parse", "v1.0.0", "HEAD").split()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"moving": moving}))
    git(fork, "restore", "--source=v1.0.0", "--staged", "--worktree", ".")
    assert kvpatch("apply", fork).code == Exit.OK
    assert holds(fork, PATCHED)


@pytest.mark.parametrize("target_intact", [True, False])
def test_links_into_an_installers_cache_come_back(kvpatch, site, home, target_intact):
    core = site / "vllm/core.py"
    cached = core.rename(home / "cached.py")
    core.symlink_to("../../cached.py")
    kvpatch("apply", site)
    if not target_intact:
        cached.unlink()
    kvpatch("revert", site)
    assert core.is_symlink() == target_intact
    assert holds(site, ORIGINALS)


@pytest.mark.parametrize(
    "name, locale",
    [(b"caf\xe9", {"LC_ALL": "C.UTF-8"}), ("café".encode(), ASCII)],
    ids=["Latin-1 under UTF-8", "UTF-8 under ASCII"],
)
def test_paths_and_names_in_any_encoding(spawn, fork, home, env, name, locale):
    fork = fork.rename(home / os.fsdecode(name))
    git(fork, "config", "user.name", os.fsdecode(name))
    (env[2] / "vllm").symlink_to(fork / "vllm")
    for command in (["list"], ["apply", fork, "--signoff"], ["status", env[0]]):
        process = spawn(*command, env=locale)
        assert (process.communicate()[1], process.returncode) == ("", Exit.OK)
    commit(fork, "Mine", {"mine.txt": "1\n"})
    spawn("revert", fork, env=locale).communicate()
    assert holds(fork, STOCK)


@pytest.mark.parametrize("shallow", [False, True])
def test_the_git_am_in_a_conflict_leads_to_markers_and_on(kvpatch, fork, home, shallow):
    commit(fork, "Mine", {"vllm/pool.py": lines("b", b10=9)})
    if shallow:  # As on a fork of another release, the patch's base is not there.
        git(home, "clone", "--quiet", "--depth=1", fork.as_uri(), "shallow")
        fork = home / "shallow"
    am = kvpatch("apply", fork).advice("git am")
    assert subprocess.run(am, cwd=fork, capture_output=True).returncode
    assert "<<<<<<<" in (fork / "vllm/pool.py").read_text()
    write(fork, {"vllm/pool.py": PATCHED["vllm/pool.py"]})
    git(fork, "add", "vllm/pool.py")
    git(fork, "am", "--continue")
    assert holds(fork, PATCHED)


@pytest.mark.parametrize("kind", ["install", "checkout"])
def test_the_skip_in_a_conflict_applies_the_rest(kvpatch, states, site, fork, kind):
    mine = {"vllm/core.py": lines("a", a10=9)}
    commit(fork, "Mine", mine)
    root = install(site, STOCK | mine) if kind == "install" else fork
    skip = kvpatch("apply", root).advice("--skip")
    assert kvpatch("apply", root, *skip).code == Exit.OK
    assert states(root) == ["conflicting", "applied", "conflicting"]


def test_the_advice_when_later_commits_block_a_revert(kvpatch, fork):
    kvpatch("apply", fork)
    commit(fork, "Mine", {"vllm/pool.py": lines("b", b10=4)})
    kvpatch("revert", fork).refused(Exit.CONFLICT, "fix-pool", "git revert")
    git(fork, "revert", "--no-edit", "-Xours", "HEAD~2")
    assert kvpatch("revert", fork, "--json").json["reverted"] == ["fix-core", "feature"]
    assert holds(fork, STOCK | {"vllm/pool.py": lines("b", b10=4)})


@pytest.mark.parametrize("obstacle", ["edit", "untracked file", "lock", "git am"])
def test_the_advice_for_a_checkout_that_is_not_ready(kvpatch, fork, patches, obstacle):
    make, words, way_out = {
        "edit": ("echo >> vllm/pool.py", "stash", "git stash"),
        "untracked file": (
            "touch tests/test_fine.py",
            "move it",
            "mv tests/*fine.py .",
        ),
        "lock": ("touch .git/index.lock", "delete it", "rm .git/index.lock"),
        "git am": (f"! git am '{patches}/feature.patch'", "--abort", "git am --abort"),
    }[obstacle]
    subprocess.run(make, shell=True, cwd=fork, check=True)
    kvpatch("apply", fork).refused(Exit.CONFLICT, words)
    subprocess.run(way_out, shell=True, cwd=fork, check=True)
    assert kvpatch("apply", fork).code == Exit.OK
