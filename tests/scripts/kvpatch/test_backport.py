"""Fixes-only releases: backport, and the files that releases share."""

import subprocess

import pytest
from tiny_vllm import (
    ROOT,
    STOCK,
    commit,
    git,
    holds,
    install,
    lines,
    sdist,
    snapshot,
    write,
)

from kvpatch.errors import Exit
from kvpatch.pins import get_pin
from kvpatch.series import read_series

# fix-pool's text fits these as it is, and fix-core needs a merge.
OLDER = STOCK | {"vllm/pool.py": "\n" + lines("b"), "vllm/core.py": lines("a", a8=5)}
FIXED = {
    "vllm/pool.py": "\n" + lines("b", b10=1),
    "vllm/core.py": lines("a", a8=5, a10=1),
}
BOTH = ["0.9.0", "0.8.0"]


def release(home, version, files):
    (home / f"cache/sdists/vllm-{version}.tar.gz").write_bytes(sdist(version, files))
    return home / f"project/.work/v{version}"


def stored(version):
    """Each patch's name, and the release whose folder holds it."""
    return {p.name: p.path.parent.name for p in read_series(get_pin(version))}


def results(run):
    return [backport["result"] for backport in run.json["backports"]]


@pytest.fixture
def older(kvpatch, home):
    for version in BOTH:
        release(home, version, OLDER)
    run = kvpatch("backport", "fix-core", "fix-pool", "--no-test", "--to", *BOTH)
    assert run.code == Exit.OK, run


def assert_unchanged_and_clean(kvpatch, home):
    for version in BOTH:
        assert kvpatch("import", "--pin", version, "--force").code == Exit.OK
        assert holds(home / f"project/.work/v{version}", FIXED)
        assert kvpatch("export", "--pin", version, "--check").code == Exit.OK


def test_text_that_fits_is_stored_once(kvpatch, older, home, site):
    for version in BOTH:
        assert stored(version) == {"fix-core": "v0.9.0", "fix-pool": "v1.0.0"}
    assert_unchanged_and_clean(kvpatch, home)
    assert kvpatch("apply", install(site, OLDER, "0.8.0")).code == Exit.OK
    assert holds(site, FIXED)


def test_a_fixes_only_release_says_so(kvpatch, older, site):
    report = kvpatch("list", "--pin", "0.9.0", "--json").json
    assert report["tier"] == "fixes"
    assert [pin["tier"] for pin in report["pins"]] == ["full", "fixes", "fixes"]
    assert "fixes only" in kvpatch("list", "--pin", "0.9.0").out
    install(site, OLDER, "0.9.0")
    kvpatch("apply", site, "--only", "feature").refused(Exit.USAGE, "vLLM 1.0.0")
    kvpatch("backport", "feature", "--to", "0.9.0").refused(Exit.USAGE, "fixes only")


def test_the_documented_git_am_applies_a_shared_series(older, home, fork):
    commit(fork, "Older", OLDER)
    page = (ROOT / "docs/maintaining.md").read_text().splitlines()
    (command,) = [line for line in page if "$P/series" in line]
    script = f"P=../project/patches/v0.8.0; {command}"
    subprocess.run(["sh", "-c", script], cwd=fork, check=True)
    assert holds(fork, FIXED)


def test_a_shared_file_merges_into_a_drifted_fork(kvpatch, older, fork):
    commit(fork, "Drift", OLDER | {"vllm/pool.py": "\n" + lines("b", b12=4)})
    git(fork, "checkout", "--quiet", "--orphan", "squashed")
    git(fork, "commit", "--quiet", "-m", "All")
    git(fork.parent, "clone", "--quiet", "--depth=1", fork.as_uri(), "shallow")
    assert kvpatch("apply", "shallow", "--pin", "0.8.0").code == Exit.OK
    merged = {"vllm/pool.py": "\n" + lines("b", b10=1, b12=4)}
    assert holds(fork.with_name("shallow"), merged)


@pytest.mark.parametrize("edit", ["amend", "drop"])
def test_an_export_leaves_other_releases_as_they_were(kvpatch, older, home, edit):
    kvpatch("import")
    work = home / "project/.work/v1.0.0"
    git(work, "reset", "--quiet", "--hard", "HEAD~2")
    if edit == "amend":
        commit(work, "New\n\nPatch-Name: fix-pool", {"vllm/pool.py": lines("b", b1=7)})
    assert "keep the old text of fix-pool" in kvpatch("export").err
    assert [stored(version)["fix-pool"] for version in BOTH] == ["v0.9.0"] * 2
    assert_unchanged_and_clean(kvpatch, home)


def test_editing_a_borrowed_patch_leaves_its_owner_alone(kvpatch, older, home, patches):
    before, work = snapshot(patches), home / "project/.work/v0.8.0"
    write(work, {"vllm/pool.py": "\n" + lines("b", b10=2)})
    git(work, "commit", "--quiet", "--all", "--amend", "--no-edit")
    assert kvpatch("export", "--pin", "0.8.0").code == Exit.OK
    assert [stored(version)["fix-pool"] for version in BOTH] == ["v1.0.0", "v0.8.0"]
    assert snapshot(patches) == before


def test_a_shared_file_changed_by_a_merge_is_caught(kvpatch, older, home, patches):
    git(patches.parent, "init", "--quiet")
    git(patches.parent, "add", "--all")
    fix = patches / "fix-pool.patch"
    fix.write_text(fix.read_text().replace("+b10 = 1", "+b10 = 3"))
    advice = "kvpatch import --pin 1.0.0 && kvpatch export --pin 1.0.0"
    kvpatch("list", "--pin", "0.8.0").refused(Exit.BAD_SERIES, "series:3", advice)
    for command in advice.split("&&"):
        assert kvpatch(*command.split()[1:]).code == Exit.OK
    assert_unchanged_and_clean(kvpatch, home)


def test_share_gives_up_a_copy(kvpatch, older, patches):
    folder = patches.with_name("v0.8.0")
    (folder / "fix-pool.patch").write_bytes((patches / "fix-pool.patch").read_bytes())
    write(folder, {"series": "../v0.9.0/fix-core.patch\nfix-pool.patch # small\n"})
    assert ".patch" not in kvpatch("export", "--pin", "0.8.0").out
    assert kvpatch("export", "--pin", "0.8.0", "--share").code == Exit.OK
    assert [path.name for path in folder.iterdir()] == ["series"]
    assert (folder / "series").read_text().endswith("  # small\n")


def test_a_conflict_is_finished_with_git_and_the_same_command(kvpatch, home):
    upstream = {"vllm/pool.py": lines("b", b10=1), "docs/pool.md": lines("d", d5=1)}
    work = release(
        home, "0.9.0", STOCK | upstream | {"vllm/core.py": lines("a", a10=9)}
    )
    command = ["backport", "fix-core", "fix-pool", "--to", "0.9.0", "--no-test"]
    run = kvpatch(*command, "--json")
    assert (run.code, results(run)) == (Exit.CONFLICT, ["conflict", "not tried"])
    assert run.json["backports"][0]["conflicts"] == ["vllm/core.py"]
    assert "<<<<<<<" in (work / "vllm/core.py").read_text()
    kvpatch(*command).refused(Exit.CONFLICT, "git cherry-pick", "--continue")

    write(work, {"vllm/core.py": lines("a", a10=10)})
    git(work, "add", "vllm/core.py")
    git(work, "-c", "core.editor=true", "cherry-pick", "--continue")
    run = kvpatch(*command, "--json")
    assert results(run) == ["already in the series", "already in the release"]
    assert stored("0.9.0") == {"fix-core": "v0.9.0"}


def test_a_requirement_that_the_series_lacks_is_dropped(kvpatch, home, patches):
    fix = patches / "fix-pool.patch"
    fix.write_text(
        fix.read_text().replace("Severity:", "Requires: fix-core\nSeverity:")
    )
    release(home, "0.9.0", OLDER)
    run = kvpatch("backport", "fix-pool", "--to", "0.9.0", "--no-test")
    assert "without fix-core" in run.err
    assert [patch.requires for patch in read_series(get_pin("0.9.0"))] == [[]]


@pytest.mark.parametrize("status, code", [(0, Exit.OK), (1, Exit.DIFFERS)])
def test_the_patchs_tests_run_on_each_release(kvpatch, older, home, status, code):
    script = f"import sys; print(*sys.argv[1:], file=open('ran', 'w')); exit({status})"
    write(home / "project", {"scripts/test": script})
    assert kvpatch("backport", "fix-pool", "--to", *BOTH).code == code
    assert (home / "ran").read_text() == "--patch=fix-pool --pin=0.8.0 --pin=0.9.0\n"


def test_a_release_that_stopped_is_not_tested_yet(kvpatch, home):
    release(home, "0.9.0", STOCK | {"vllm/pool.py": lines("b", b10=9)})
    run = kvpatch("backport", "fix-core", "fix-pool", "--to", "0.9.0", "--json")
    assert (results(run), run.json["tests_passed"]) == (["picked", "conflict"], None)


def test_a_wrong_name_starts_no_series(kvpatch, home):
    before = snapshot(home / "project")
    kvpatch("backport", "fix", "--to", "0.9.0").refused(Exit.USAGE, "kvpatch list")
    assert snapshot(home / "project") == before


def test_a_feature_starts_no_series(kvpatch, home):
    release(home, "0.9.0", OLDER)
    before = snapshot(home / "project")
    run = kvpatch("backport", "fix-pool", "feature", "--to", "0.9.0")
    assert snapshot(home / "project") == before
    run.refused(Exit.USAGE, "fixes only", "kvpatch rebase 0.9.0")
