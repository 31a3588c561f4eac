"""apply, status and revert on a git checkout."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from tiny_vllm import (
    NAMES,
    PATCHED,
    STOCK,
    SUBJECTS,
    commit,
    git,
    holds,
    lines,
    snapshot,
    write,
)

from kvpatch.errors import Exit

APPLIED, ABSENT = ["applied"] * 3, ["absent"] * 3
# Inside the context of two patches, so that only a merge fits them.
DRIFT = {"vllm/core.py": lines("a", a8=5), "tests/test_core.py": lines("t", t3=5)}


def log(repo, form="%s"):
    return git(repo, "log", "--reverse", f"--format={form}").splitlines()


def state(repo):
    return git(repo, "rev-parse", "HEAD"), git(repo, "status", "-s"), snapshot(repo)


def test_one_whole_commit_a_patch_and_back(kvpatch, states, fork):
    before = state(fork)
    assert kvpatch("apply", fork, "--dry-run", "--json").json["applied"] == NAMES
    assert state(fork) == before

    assert kvpatch("apply", fork).code == Exit.OK
    assert log(fork) == ["Release", *SUBJECTS]
    assert log(fork, "%an/%cn")[1:] == ["vllm-kv-patches/User"] * 3
    assert git(fork, "log", "-1", "--format=%b").endswith("\nRequires: fix-core")
    assert holds(fork, PATCHED)
    assert git(fork, "diff-index", "HEAD") == git(fork, "status", "-s") == ""
    assert states(fork) == APPLIED

    patched = state(fork)
    assert kvpatch("apply", fork).code == Exit.OK
    assert kvpatch("revert", fork, "--dry-run", "--json").json["reverted"] == NAMES
    assert state(fork) == patched
    assert kvpatch("revert", fork).code == Exit.OK
    assert state(fork) == before


def test_signoff_is_the_users_and_needs_a_name(kvpatch, fork, home):
    kvpatch("apply", fork, "--only", "fix-core", "--signoff")
    assert git(fork, "log", "-1", "--format=%b").endswith(
        "Pending\nSigned-off-by: User <u@example.invalid>"
    )
    (home / "gitconfig").write_text("")
    kvpatch("apply", fork, "--signoff").refused(Exit.USAGE, "user.name")
    assert kvpatch("apply", fork).code == Exit.OK
    assert log(fork) == ["Release", *SUBJECTS]


def test_a_drifted_fork_is_merged_and_judged_by_content(kvpatch, states, fork):
    drifted = commit(fork, "Drift", DRIFT)
    assert states(fork) == ABSENT
    assert kvpatch("apply", fork).code == Exit.OK
    assert holds(fork, {"vllm/core.py": lines("a", a8=5, a10=2, a25=2)})
    assert holds(fork, {"tests/test_core.py": lines("t", t3=5, t5=1)})
    assert states(fork) == APPLIED
    assert kvpatch("apply", fork, "--json").json["applied"] == []
    commit(fork, "Mine", {"mine.txt": "1\n"})
    kvpatch("revert", fork)
    assert git(fork, "diff", "--name-only", drifted) == "mine.txt"


def test_a_shallow_clone_merges_with_the_help_of_the_sdist(kvpatch, fork, home):
    commit(fork, "Drift", DRIFT)
    git(home, "clone", "--quiet", "--depth=1", fork.as_uri(), "shallow")
    assert kvpatch("apply", "shallow").code == Exit.OK
    assert holds(home / "shallow", {"vllm/core.py": lines("a", a8=5, a10=2, a25=2)})
    git(home / "shallow", "fsck", "--strict")


def test_a_conflict_changes_nothing(kvpatch, states, fork):
    commit(fork, "Mine", {"vllm/core.py": lines("a", a10=9)})
    before = state(fork)
    kvpatch("apply", fork).refused(Exit.CONFLICT, "fix-core", "vllm/core.py", "git am")
    assert state(fork) == before
    assert states(fork) == ["conflicting", "absent", "conflicting"]
    assert kvpatch("apply", fork, "--only", "fix-pool").code == Exit.OK


@pytest.mark.parametrize("staged", [False, True])
def test_a_dirty_checkout_is_refused(kvpatch, states, fork, staged):
    write(fork, {"vllm/pool.py": PATCHED["vllm/pool.py"]})
    if staged:
        git(fork, "add", "vllm/pool.py")
    before = state(fork)
    for command in ("apply", "revert"):
        kvpatch(command, fork).refused(Exit.CONFLICT, "vllm/pool.py", "stash")
    assert state(fork) == before
    assert states(fork) == ["absent", "applied", "absent"]


def test_untracked_files_matter_only_when_in_the_way(kvpatch, fork):
    mine = {"notes.txt": "mine\n", "tests/test_fine.py": "mine\n"}
    write(fork, mine)
    kvpatch("apply", fork).refused(Exit.CONFLICT, "test_fine.py", "move it")
    assert kvpatch("apply", fork, "--only", "fix-core,fix-pool").code == Exit.OK
    assert holds(fork, mine)


def test_an_unfinished_git_command_is_refused(kvpatch, fork, patches):
    command = ["git", "-C", fork, "am", patches / "feature.patch"]
    assert subprocess.run(command, capture_output=True).returncode
    kvpatch("apply", fork).refused(Exit.CONFLICT, "git am", "--abort")


def test_revert_keeps_later_commits(kvpatch, states, fork):
    kvpatch("apply", fork)
    mine = commit(fork, "Mine", {"vllm/pool.py": lines("b", b10=1, b12=4)})
    assert kvpatch("revert", fork, "--json").json["reverted"] == NAMES
    assert git(fork, "rev-parse", "HEAD~3") == mine
    assert holds(fork, STOCK | {"vllm/pool.py": lines("b", b12=4)})
    assert states(fork) == ABSENT
    assert kvpatch("revert", fork, "--json").json["files"] == []


def test_revert_keeps_what_was_amended_into_our_commit(kvpatch, fork):
    kvpatch("apply", fork)
    write(fork, {"docs/pool.md": lines("d", d5=1, d20=4)})
    git(fork, "commit", "--quiet", "--all", "--amend", "--no-edit")
    kvpatch("revert", fork)
    assert holds(fork, STOCK | {"docs/pool.md": lines("d", d20=4)})


def test_revert_does_not_rewrite_pushed_commits(kvpatch, fork):
    kvpatch("apply", fork, "--only", "fix-core")
    git(fork, "update-ref", "refs/remotes/origin/main", "HEAD")
    kvpatch("apply", fork)
    assert kvpatch("revert", fork, "--json").json["reverted"] == NAMES
    assert log(fork) == ["Release", SUBJECTS[0], f'Revert "{SUBJECTS[0]}"']
    assert holds(fork, STOCK)


def test_revert_keeps_a_fix_that_the_fork_made_itself(kvpatch, fork):
    mine = commit(fork, "My own fix", {"vllm/pool.py": PATCHED["vllm/pool.py"]})
    assert kvpatch("apply", fork, "--json").json["already_applied"] == ["fix-pool"]
    assert kvpatch("revert", fork, "--json").json["kept"] == ["fix-pool"]
    assert git(fork, "rev-parse", "HEAD") == mine


@pytest.mark.parametrize("flags", [[], ["-k"]], ids=["plain", "keeping the subject"])
def test_revert_undoes_git_am(kvpatch, fork, patches, flags):
    git(fork, "am", *flags, *(patches / f"{name}.patch" for name in NAMES))
    assert kvpatch("revert", fork, "--json").json["reverted"] == NAMES
    assert git(fork, "diff", "v1.0.0") == ""


def test_revert_leaves_the_release_in_a_tree_that_import_made(kvpatch, home):
    kvpatch("import")
    work = home / "project/.work/v1.0.0"
    assert kvpatch("revert", work, "--json").json["reverted"] == NAMES
    assert holds(work, STOCK)


def test_revert_refuses_when_later_commits_changed_the_lines(kvpatch, fork):
    kvpatch("apply", fork)
    commit(fork, "Mine", {"vllm/pool.py": lines("b", b10=4)})
    before = state(fork)
    kvpatch("revert", fork).refused(Exit.CONFLICT, "fix-pool", "git revert")
    assert state(fork) == before


def test_the_tag_gives_the_version_and_a_given_pin_is_remembered(kvpatch, states, fork):
    commit(fork, "Next release", {"news.txt": "1\n"})
    git(fork, "tag", "v1.1.0")
    kvpatch("apply", fork).refused(Exit.UNSUPPORTED, "1.1.0", "--pin")
    kvpatch("apply", fork, "--pin", "1.0.0")
    assert states(fork) == APPLIED


def test_a_reverted_series_does_not_outlive_its_release(kvpatch, fork, next_pin):
    kvpatch("apply", fork)
    commit(fork, "Mine", {"mine.txt": "1\n"})
    kvpatch("revert", fork)
    git(fork, "tag", "v1.0.5")
    assert kvpatch("status", fork, "--json").json["pin"] == "1.0.0"
    commit(fork, "Next release", {"news.txt": "1\n"})
    git(fork, "tag", "v1.1.0")
    assert kvpatch("apply", fork, "--json").json["pin"] == "1.1.0"


def test_a_linked_worktree_with_crlf_under_a_hooks_variables(
    kvpatch, fork, home, monkeypatch
):
    git(fork, "config", "core.autocrlf", "true")
    git(fork, "worktree", "add", "--quiet", "--detach", home / "linked")
    before = state(fork)
    with monkeypatch.context() as patch:
        patch.setenv("GIT_DIR", str(fork / ".git"))
        assert kvpatch("apply", "linked").code == Exit.OK
    assert b"a10 = 2\r\n" in (home / "linked/vllm/core.py").read_bytes()
    assert git(home / "linked", "status", "-s") == ""
    assert state(fork) == before


def test_a_format_1_record_is_still_read(kvpatch, fork):
    before = state(fork)
    kvpatch("apply", fork, "--only", "fix-core")
    shutil.rmtree(fork / ".git/kvpatch")
    stored = Path(__file__).with_name("checkout-record-1.json").read_text()
    (placeholder,) = json.loads(stored)["pins"]
    record = stored.replace(placeholder, git(fork, "rev-parse", "HEAD"))
    write(fork, {".git/kvpatch/record.json": record})
    kvpatch("revert", fork)
    assert state(fork) == before
