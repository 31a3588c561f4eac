"""`propose`, and its commands in docs/maintaining.md as they are typed."""

import re
import shlex

import pytest
from tiny_vllm import PATCHED, ROOT, SUBJECTS, commit, git, holds, lines, snapshot

from kvpatch.cli import main
from kvpatch.errors import Exit
from kvpatch.pins import get_pin, pins_by_age
from kvpatch.series import closure, named, read_series
from kvpatch.stock import STOCK, stock_repo

USER = "User <u@example.invalid>"
PAGE = (ROOT / "docs/maintaining.md").read_text()
ROWS = re.findall(r"\| `kvpatch (propose (\S+) .*)` \| (.*) \|", PAGE)


def test_the_branch_has_the_users_commits_and_none_of_our_trailers(kvpatch, fork):
    report = kvpatch("propose", "feature", fork, "--signoff", "--json").json
    assert report["committed"] == ["fix-core", "feature"]
    assert git(fork, "branch", "--show-current") == report["branch"] == "feature"
    assert git(fork, "rev-parse", "main") == git(fork, "rev-parse", "HEAD~2")
    assert holds(fork, {p: PATCHED[p] for p in ("vllm/core.py", "tests/test_fine.py")})
    assert git(fork, "log", "-1", "--format=%an <%ae>%n%B").splitlines() == [
        *(USER, SUBJECTS[2], "", "Why.", ""),
        *("Assisted-by: an AI model", f"Signed-off-by: {USER}"),
    ]


def test_a_fix_that_upstream_has_makes_no_branch(kvpatch, fork):
    git(fork, "tag", "v1.1.0", commit(fork, "Newer", {"new.txt": ""}))
    run = kvpatch("propose", "fix-pool", fork)
    assert run.code == Exit.OK and "fixed upstream" in run.out
    assert git(fork, "branch") == "* main"


def test_a_conflict_or_an_unknown_user_changes_nothing(kvpatch, fork, site, home):
    commit(fork, "Mine", {"vllm/core.py": lines("a", a10=7)})
    before = snapshot(fork)
    assert kvpatch("propose", "feature", fork).code == Exit.CONFLICT
    (home / "gitconfig").write_text("")
    kvpatch("propose", "fix-pool", fork).refused(Exit.USAGE, "user.name")
    assert snapshot(fork) == before and git(fork, "branch") == "* main"
    kvpatch("propose", "fix-pool", site).refused(Exit.USAGE, "not a git checkout")


def test_the_page_has_each_change_with_the_releases_that_carry_it():
    assert len(ROWS) >= 4
    for _, name, releases in ROWS:
        having = [
            pin.version
            for pin in pins_by_age()
            if name in [patch.name for patch in read_series(pin)]
        ]
        assert re.findall(r"[\d.]+", releases) == sorted({having[0], having[-1]})


@pytest.mark.needs_vllm
@pytest.mark.parametrize("command, name, releases", ROWS, ids=[row[1] for row in ROWS])
def test_the_pages_command_leaves_a_branch(tmp_path, command, name, releases):
    """On a fork of the newest release in its row."""
    pin, fork = get_pin(releases.split()[-1]), tmp_path / "vllm"
    series = read_series(pin)
    wanted = closure(series, named(series, [name]))
    git(tmp_path, "clone", "--quiet", "--no-checkout", stock_repo(pin), fork)
    git(fork, "checkout", "--quiet", "-b", "main", STOCK)
    git(fork, "tag", f"v{pin.version}")
    git(fork, "config", "user.name", "User")
    git(fork, "config", "user.email", "u@example.invalid")
    assert main(shlex.split(command.replace("~", str(tmp_path)))) == Exit.OK
    assert git(fork, "branch", "--show-current") == name
    log = git(fork, "log", "--reverse", "--format=%an <%ae> %s", "main..").splitlines()
    assert log == [f"{USER} {patch.subject}" for patch in wanted]
    changed = git(fork, "diff", "--name-only", "main").splitlines()
    assert set(changed) == {path for patch in wanted for path in patch.files}
