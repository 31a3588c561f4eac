"""import and export."""

import pytest
from tiny_vllm import PATCHED, STOCK, SUBJECTS, commit, git, holds, snapshot, write

from kvpatch.errors import Exit
from kvpatch.pins import get_pin
from kvpatch.series import read_series
from kvpatch.stock import lay_down

NEW = {"vllm/new.py": "new = 1\n"}


@pytest.fixture
def work(kvpatch, home):
    assert kvpatch("import").code == Exit.OK
    return home / "project/.work/v1.0.0"


def drop_last_patch(patches):
    (patches / "series").write_text("fix-core.patch\nfix-pool.patch\n")


def test_import_gives_stock_plus_one_commit_a_patch(kvpatch, work):
    subjects = git(work, "log", "--reverse", "--format=%s", "stock..").splitlines()
    assert subjects == SUBJECTS
    assert holds(work, PATCHED)
    assert set(git(work, "ls-tree", "-r", "--name-only", "stock").split()) == set(STOCK)
    time = (work / "vllm/core.py").stat().st_mtime_ns
    assert kvpatch("import").err == ""
    assert (work / "vllm/core.py").stat().st_mtime_ns == time


@pytest.mark.parametrize("text", [None, "", "# nothing yet\n"])
def test_no_series_means_stock(kvpatch, work, patches, site, text):
    (patches / "series").unlink()
    if text is not None:
        (patches / "series").write_text(text)
    assert kvpatch("import").code == Exit.OK
    assert git(work, "rev-parse", "HEAD") == git(work, "rev-parse", "stock")
    assert str(patches) not in kvpatch("export", "--check").out
    kvpatch("apply", site).refused(Exit.BAD_SERIES, "lists no patch")


def test_export_ignores_git_settings_authors_and_dates(
    kvpatch, work, patches, home, monkeypatch
):
    before = snapshot(patches)
    amend = "git commit --quiet --amend --no-edit --reset-author"
    git(work, "rebase", "--quiet", "--exec", amend, "stock")
    settings = """
[format]
signoff = true
subjectPrefix = RFC
numbered = true
thread = true
[diff]
noprefix = true
context = 9
[core]
abbrev = 20
[i18n]
logOutputEncoding = latin1
"""
    for config in (home / "gitconfig", work / ".git/config"):
        config.write_text(config.read_text() + settings)
    write(home, {"xdg/git/attributes": "*.py -diff\n"})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "xdg"))
    monkeypatch.setenv("GIT_DIFF_OPTS", "-u1")
    assert kvpatch("export").out == ""
    assert snapshot(patches) == before


def test_a_patch_file_holds_nothing_that_varies(patches):
    assert (patches / "feature.patch").read_text().partition("---\n")[0] == (
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001\n"
        "From: vllm-kv-patches <vllm-kv-patches@example.invalid>\n"
        "Date: Thu, 1 Jan 2026 00:00:00 +0000\n"
        "Subject: [Core] Add a feature\n\n"
        "Why.\n\nSeverity: feature\nUpstream-Status: Pending\n"
        "Replaces: old-both\nRequires: fix-core\n"
    )
    assert "\n-- \n" not in (patches / "feature.patch").read_text()


def test_export_adds_and_removes_patches_and_keeps_the_rest(kvpatch, work, patches):
    series = "### Fixes\n# First\nfix-core.patch\nfix-pool.patch  # small\n"
    write(patches, {"series": series + "feature.patch\n", "draft.patch": "mine\n"})
    git(work, "reset", "--quiet", "--hard", "HEAD^")
    commit(work, "Add\n\nPatch-Name: new", NEW)
    before = snapshot(patches)
    run = kvpatch("export", "--check")
    assert run.code == Exit.DIFFERS and snapshot(patches) == before
    assert kvpatch(*run.advice("kvpatch export --pin")[1:]).code == Exit.OK
    assert (patches / "series").read_text() == series + "new.patch\n"
    names = {path.stem for path in patches.glob("*.patch")}
    assert names == {"fix-core", "fix-pool", "new", "draft"}
    assert kvpatch("export", "--check").code == Exit.OK


@pytest.mark.parametrize(
    "message, advice",
    [
        ("No name", "Patch-Name"),
        ("Bad name\n\nPatch-Name: ../x", "Patch-Name"),
        ("Twice\n\nPatch-Name: feature", "repeats"),
        (f"fixup! {SUBJECTS[0]}", "--autosquash"),
        ("Rule\n\nAbove\n---\nBelow\n\nPatch-Name: new", "reads as a diff"),
        ("Orphan\n\nRequires: gone\nPatch-Name: new", "requires gone"),
    ],
)
def test_export_refuses_a_commit_that_makes_no_patch(
    kvpatch, work, patches, message, advice
):
    before = snapshot(patches)
    commit(work, message, NEW)
    kvpatch("export").refused(Exit.CONFLICT, advice)
    assert snapshot(patches) == before


def test_export_does_not_overwrite_newer_patches(kvpatch, work, patches):
    drop_last_patch(patches)
    run = kvpatch("export")
    run.refused(Exit.CONFLICT, "--force")
    assert kvpatch(*run.advice("kvpatch export --pin")[1:]).code == Exit.OK
    assert "feature" in (patches / "series").read_text()


def test_import_follows_the_series_after_an_export(kvpatch, work, patches):
    commit(work, "Add\n\nPatch-Name: new", NEW)
    kvpatch("export")
    drop_last_patch(patches)
    assert kvpatch("import").code == Exit.OK
    assert git(work, "log", "-1", "--format=%s") == SUBJECTS[1]
    assert not (work / "vllm/new.py").exists()


@pytest.mark.parametrize("committed", [False, True])
def test_import_keeps_unexported_work_unless_forced(kvpatch, work, patches, committed):
    mine = {"vllm/pool.py": "mine = 1\n"}
    write(work, mine)
    if committed:
        commit(work, "Mine", mine)
    assert kvpatch("import").code == Exit.OK
    drop_last_patch(patches)
    run = kvpatch("import")
    run.refused(Exit.CONFLICT, "not exported", "--force")
    assert holds(work, mine)
    assert kvpatch(*run.advice("kvpatch import --pin")[1:]).code == Exit.OK
    assert not holds(work, mine)


def test_a_patch_that_does_not_apply_leaves_the_tree_alone(kvpatch, work, patches):
    fix = patches / "fix-pool.patch"
    fix.write_text(fix.read_text().replace("-b10 = 0", "-b10 = 5"))
    kvpatch("import").refused(Exit.BAD_SERIES, "fix-pool.patch", "does not apply")
    assert holds(work, PATCHED)


def test_lay_down_moves_between_any_sets_of_patches(home):
    pin = get_pin()
    tree = lay_down(pin, home / "tree", read_series(pin))
    assert holds(tree, PATCHED)
    built = {"vllm/_C.so": "built"}
    write(tree, built)
    assert holds(lay_down(pin, tree), STOCK | built)
