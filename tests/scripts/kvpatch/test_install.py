"""apply, status and revert on a vLLM that is plain files."""

import json
import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_vllm import (
    NAMES,
    PATCHED,
    STOCK,
    code,
    git,
    holds,
    install,
    lines,
    snapshot,
    write,
)

from kvpatch.errors import Exit

APPLIED, ABSENT = ["applied"] * 3, ["absent"] * 3


def test_apply_then_revert_gives_the_exact_tree_back(kvpatch, states, site):
    (site / "vllm/pool.py").chmod(0o750)
    py_compile.compile(site / "vllm/core.py")
    before, time = snapshot(site), (site / "vllm/core.py").stat().st_mtime_ns
    assert states(site) == ABSENT
    assert kvpatch("status", site).code == Exit.DIFFERS

    assert kvpatch("apply", site, "--json").json["applied"] == NAMES
    assert holds(site, code(PATCHED))
    assert (site / "vllm/pool.py").stat().st_mode & 0o777 == 0o750
    assert states(site) == APPLIED
    assert kvpatch("status", site).code == Exit.OK

    for module in ("core.py", "fine/__init__.py"):
        py_compile.compile(site / "vllm" / module)
    assert kvpatch("revert", site, "--json").json["reverted"] == NAMES
    assert snapshot(site) == before
    assert (site / "vllm/core.py").stat().st_mtime_ns == time
    assert kvpatch("revert", site, "--json").json["files"] == []


def test_new_files_are_as_readable_as_their_folder_under_any_umask(spawn, site):
    (site / "vllm").chmod(0o755)
    process = spawn("apply", site, umask=0o077)
    process.stdout.close()  # Nor does it matter whether anyone reads the report.
    assert (process.stderr.read(), process.wait()) == ("", Exit.OK)
    paths = ("fine", "fine/__init__.py", ".kvpatch", ".kvpatch/record.json")
    modes = [(site / "vllm" / path).stat().st_mode & 0o777 for path in paths]
    assert modes == [0o755, 0o644] * 2


def test_only_vllm_changes_in_an_unpacked_sdist(kvpatch, home):
    write(home / "sdist", STOCK)
    assert kvpatch("apply", "sdist").code == Exit.OK
    assert holds(home / "sdist", STOCK | code(PATCHED))
    assert not (home / "sdist/tests/test_fine.py").exists()


def test_a_second_apply_changes_nothing(kvpatch, site):
    kvpatch("apply", site)
    before, inode = snapshot(site), (site / "vllm/core.py").stat().st_ino
    again = kvpatch("apply", site, "--json")
    assert again.code == Exit.OK
    assert (again.json["applied"], again.json["already_applied"]) == ([], NAMES)
    assert snapshot(site) == before
    assert (site / "vllm/core.py").stat().st_ino == inode


def test_dry_runs_report_and_write_nothing(kvpatch, site):
    for command in ("apply", "revert"):
        before = snapshot(site)
        dry = kvpatch(command, site, "--dry-run", "--json").json
        assert snapshot(site) == before
        assert dry["files"] == ["vllm/core.py", "vllm/fine/__init__.py", "vllm/pool.py"]
        assert kvpatch(command, site, "--json").json == dry | {"dry_run": False}


def test_only_brings_requirements_and_adds_to_what_is_there(kvpatch, states, site):
    before = snapshot(site)
    kvpatch("apply", site, "--only", "feature")
    assert states(site) == ["applied", "absent", "applied"]
    assert kvpatch("status", site, "--only", "feature").code == Exit.OK
    kvpatch("apply", site, "--only", "fix-pool.patch")
    assert states(site) == APPLIED
    kvpatch("revert", site)
    assert snapshot(site) == before
    kvpatch("apply", site, "--only", "fix-cor").refused(Exit.USAGE, "kvpatch list")


def test_status_needs_no_record(kvpatch, states, site):
    write(site, code(PATCHED))
    assert states(site) == APPLIED
    write(site, {"vllm/pool.py": lines("b", b10=7)})
    assert states(site) == ["applied", "conflicting", "applied"]
    (site / "vllm/fine/__init__.py").unlink()
    assert states(site)[2] == "conflicting"


def test_a_patch_is_absent_though_its_result_stands_elsewhere(states, site):
    write(site, {"vllm/pool.py": lines("b") + lines("b", b10=1)})
    assert states(site) == ABSENT
    write(site, {"vllm/pool.py": "\n" + lines("b", b10=1) + lines("b")})
    assert states(site)[1] == "applied"


def test_a_newer_series_replaces_the_one_applied(kvpatch, site, patches):
    before = snapshot(site)
    kvpatch("apply", site)
    fix = patches / "fix-pool.patch"
    fix.write_text(fix.read_text().replace("+b10 = 1", "+b10 = 3"))
    (patches / "series").write_text("fix-core.patch\nfix-pool.patch\n")
    assert kvpatch("apply", site).code == Exit.OK
    expected = {"vllm/pool.py": lines("b", b10=3), "vllm/core.py": lines("a", a10=1)}
    assert holds(site, expected)
    assert not (site / "vllm/fine/__init__.py").exists()
    kvpatch("revert", site)
    assert snapshot(site) == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_files_linked_to_an_installers_cache_are_replaced(kvpatch, site, home, link):
    cached = (site / "vllm/core.py").rename(home / "cached.py")
    link(cached, site / "vllm/core.py")
    kvpatch("apply", site)
    assert holds(site, code(PATCHED))
    assert cached.read_text() == STOCK["vllm/core.py"]


def test_bytecode_that_ignores_its_source_does_not_hide_a_patch(
    kvpatch, site, env, monkeypatch
):
    monkeypatch.setattr(sys, "pycache_prefix", None)
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    command = [env[1], "-c", "import core; print(core.a10)"]
    for step, value in (("apply", b"2\n"), ("revert", b"0\n")):
        py_compile.compile(site / "vllm/core.py", invalidation_mode=unchecked)
        kvpatch(step, site)
        assert subprocess.check_output(command, cwd=site / "vllm") == value


def test_finds_the_interpreters_vllm_in_a_venv_inside_a_repo(kvpatch, home, env):
    _, python, site = env
    git(home, "init", "--quiet")
    install(site)
    write(home, STOCK)  # A vllm/ in the current folder is not the installed one.
    assert kvpatch("apply", "--python", python).code == Exit.OK
    assert holds(site, code(PATCHED))
    assert holds(home, STOCK)


def test_with_no_arguments_it_patches_its_own_environment(kvpatch, env, monkeypatch):
    _, python, site = env
    monkeypatch.setattr("sys.executable", str(python))
    kvpatch("apply").refused(Exit.UNSUPPORTED, "not installed", "--python")
    install(site)
    assert kvpatch("apply").code == Exit.OK
    assert holds(site, code(PATCHED))


def test_a_path_may_be_a_venv_or_the_package(kvpatch, env):
    folder, _, site = env
    install(site)
    for path in (folder, site, site / "vllm"):
        assert kvpatch("status", path, "--json").json["path"] == str(site)
    kvpatch("status", folder / "bin").refused(Exit.UNSUPPORTED, "no vLLM")
    kvpatch("status", "--python", "nowhere").refused(Exit.USAGE, "--python")


def test_editable_installs_are_patched_at_their_source(kvpatch, home, env, fork):
    _, python, site = env
    write(home / "source", STOCK)
    (site / "editable.pth").write_text(f"{home / 'source'}\n")
    assert kvpatch("apply", "--python", python, "--json").json["kind"] == "install"
    assert holds(home / "source", code(PATCHED))

    finder = f"""
import importlib.machinery, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [{str(fork)!r}])
sys.meta_path.append(Finder)
"""
    write(site, {"finder.py": finder, "editable.pth": "import finder\n"})
    assert kvpatch("apply", "--python", python, "--json").json["kind"] == "checkout"
    assert holds(fork, PATCHED)


@pytest.mark.parametrize("version", ["1.0.0+cu130", "1.0"])
def test_spellings_of_the_version_pick_the_pin(kvpatch, site, version):
    install(site, version=version)
    assert kvpatch("apply", site, "--json").json["pin"] == "1.0.0"


@pytest.mark.parametrize("version", ["1.1.0", "1.0.0rc1", "1.0.1.dev3+g12ab", "dev"])
def test_other_versions_need_a_pin(kvpatch, states, site, version):
    before = snapshot(install(site, version=version))
    kvpatch("apply", site).refused(Exit.UNSUPPORTED, version, "1.0.0", "--pin")
    assert snapshot(site) == before
    assert kvpatch("apply", site, "--pin", "v1.0.0").code == Exit.OK
    assert states(site) == APPLIED


def test_an_edited_file_is_refused_unless_forced(kvpatch, site):
    write(site, {"vllm/pool.py": lines("b", b29=9)})
    before = snapshot(site)
    kvpatch("apply", site).refused(Exit.CONFLICT, "pool.py was edited", "--force")
    assert snapshot(site) == before
    assert kvpatch("apply", site, "--force").code == Exit.OK
    assert holds(site, {"vllm/pool.py": lines("b", b10=1, b29=9)})
    assert kvpatch("apply", site).code == Exit.OK
    kvpatch("revert", site)
    assert snapshot(site) == before


def test_one_conflict_stops_every_patch(kvpatch, site):
    before = snapshot(install(site, STOCK | {"vllm/pool.py": lines("b", b10=9)}))
    run = kvpatch("apply", site, "--json")
    run.refused(Exit.CONFLICT, "fix-pool", "vllm/pool.py", "--only")
    assert run.json["exit_code"] == Exit.CONFLICT
    assert snapshot(site) == before


def test_an_edit_after_apply_is_never_lost_unasked(kvpatch, site):
    stock = snapshot(site)
    kvpatch("apply", site, "--only", "fix-core")
    write(site, {"vllm/core.py": lines("a", a10=1, a0=9)})
    before = snapshot(site)
    assert kvpatch("apply", site, "--only", "fix-core").code == Exit.OK
    for command in (["revert"], ["apply"], ["apply", "--force"]):
        kvpatch(*command, site).refused(Exit.CONFLICT, "core.py was edited")
    assert snapshot(site) == before
    kvpatch(*kvpatch("revert", site).advice("kvpatch revert")[1:])
    assert snapshot(site) == stock


@pytest.mark.parametrize(
    "files, version",
    [
        pytest.param(STOCK, "1.0.0", id="the same wheel"),
        pytest.param(STOCK | {"vllm/core.py": "new = 1\n"}, "2.0.0", id="an upgrade"),
        pytest.param(PATCHED, "1.0.0", id="a wheel built with the patches"),
    ],
)
def test_revert_after_a_reinstall_brings_no_old_file_back(
    kvpatch, site, home, files, version
):
    kvpatch("apply", site)
    install(site, files, version)
    assert kvpatch("revert", site, "--json").json["reverted"] == []
    assert snapshot(site) == snapshot(install(home / "fresh", files, version))


def test_apply_after_a_reinstall_starts_afresh(kvpatch, states, site):
    before = snapshot(site)
    kvpatch("apply", site)
    install(site)
    assert states(site) == ABSENT
    kvpatch("apply", site, "--only", "fix-pool")
    assert states(site) == ["absent", "applied", "absent"]
    kvpatch("revert", site)
    assert snapshot(site) == before


def test_without_git_apply_refuses_and_revert_works(kvpatch, site, monkeypatch):
    before = snapshot(site)
    kvpatch("apply", site)
    monkeypatch.setenv("PATH", str(site))
    assert kvpatch("revert", site).code == Exit.OK
    kvpatch("apply", site).refused(Exit.ENVIRONMENT, "git is not on PATH", "install")
    assert snapshot(site) == before


def test_signoff_is_refused_where_nothing_is_committed(kvpatch, site):
    kvpatch("apply", site, "--signoff").refused(Exit.USAGE, "--signoff")


def test_a_format_1_record_is_still_reverted(kvpatch, site):
    before = snapshot(site)
    write(site, code(PATCHED))
    folder = site / "vllm/.kvpatch"
    for name in ("core.py", "pool.py"):
        write(folder, {f"originals/{name}.orig": STOCK[f"vllm/{name}"]})
    shutil.copy(
        Path(__file__).with_name("install-record-1.json"), folder / "record.json"
    )
    assert kvpatch("revert", site, "--json").json["reverted"] == NAMES
    assert snapshot(site) == before


@pytest.mark.parametrize(
    "path, text, exit_code, advice",
    [
        ("record.json", json.dumps({"format": 2}), Exit.UNSUPPORTED, "upgrade kvpatch"),
        ("record.json", '{"format": 1, "fi', Exit.CONFLICT, "reinstall"),
        ("originals/pool.py.orig", "other = 1\n", Exit.CONFLICT, "reinstall"),
    ],
)
def test_a_record_that_cannot_be_trusted_is_not_acted_on(
    kvpatch, site, path, text, exit_code, advice
):
    kvpatch("apply", site)
    write(site / "vllm/.kvpatch", {path: text})
    before = snapshot(site)
    kvpatch("revert", site).refused(exit_code, path, advice)
    assert snapshot(site) == before
