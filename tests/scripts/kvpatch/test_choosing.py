"""--fixes, --skip and `revert --only`, on an install and on a checkout."""

import pytest
from tiny_vllm import NAMES, PATCHED, STOCK, code, commit, git, holds, install, snapshot

from kvpatch.errors import Exit


@pytest.fixture(params=["site", "fork"])
def root(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    "options, applied",
    [
        ("--fixes", ["fix-core", "fix-pool"]),
        ("--fixes --skip old-pool", ["fix-core"]),
        ("--fixes --only feature", ["fix-core", "fix-pool", "feature"]),
        ("--skip fix-pool", ["fix-core", "feature"]),
        ("--skip fix-core", ["fix-pool"]),
    ],
)
def test_apply_and_status_take_the_same_choice(kvpatch, site, options, applied):
    assert kvpatch("status", site, *options.split()).code == Exit.DIFFERS
    assert kvpatch("apply", site, "--json", *options.split()).json["applied"] == applied
    assert kvpatch("status", site, *options.split()).code == Exit.OK


@pytest.mark.parametrize(
    "options, words",
    [
        ("--skip fix-cor", "kvpatch list"),
        ("--only feature --skip fix-core", "feature requires"),
        ("--skip fix-core,fix-pool", "no patch"),
    ],
)
def test_a_choice_that_makes_no_sense_is_refused(kvpatch, site, options, words):
    run = kvpatch("apply", site, *options.split())
    assert run.code == Exit.USAGE and words in run.err


def test_apply_ends_with_what_to_do_next(kvpatch, site, patches):
    path = patches / "feature.patch"
    path.write_text(path.read_text().replace("old-both", "swa-fine-hits"))
    assert "--prefix-match-unit" not in kvpatch("apply", site, "--fixes").out
    run = kvpatch("apply", site)
    assert "Restart vLLM" in run.out and "--prefix-match-unit" in run.out
    assert run.advice("kvpatch check") == ["kvpatch", "check", str(site)]
    with pytest.raises(SystemExit, match="0"):
        kvpatch(*run.advice("kvpatch advise")[1:])
    assert "Restart" not in kvpatch("apply", site).out


def test_a_name_that_upstream_fixed_says_so_and_selects_nothing(
    kvpatch, states, root, patches, next_pin
):
    (patches.with_name("v1.1.0") / "series").write_text("fix-core\nfeature\n")
    only = [root, "--pin", "1.1.0", "--only"]
    for verb in ("apply", "status"):
        run = kvpatch(verb, *only, "fix-pool")
        assert run.code == Exit.OK and "upstream has the fix since 1.1.0" in run.err
    assert holds(root, code(STOCK))
    assert kvpatch("apply", *only, "old-pool,fix-core").code == Exit.OK
    assert kvpatch("revert", *only, "fix-pool").code == Exit.OK
    assert states(root) == ["applied", "absent"]


def test_fixes_on_a_patched_tree_says_how_to_take_features_off(kvpatch, states, root):
    stock = snapshot(root)
    kvpatch("apply", root)
    run = kvpatch("apply", root, "--fixes")
    assert run.code == Exit.OK and "Features are still on" in run.out
    assert kvpatch(*run.advice("kvpatch revert")[1:]).code == Exit.OK
    assert states(root) == ["applied", "applied", "absent"]
    assert not (root / "vllm/fine/__init__.py").exists()
    assert kvpatch("apply", root, "--fixes", "--json").json["still_applied"] == []
    kvpatch("revert", root)
    assert snapshot(root) == stock


def test_revert_only_refuses_while_a_patch_that_stays_needs_it(kvpatch, states, root):
    stock = snapshot(root)
    kvpatch("apply", root)
    before, command = snapshot(root), ["revert", root, "--only", "fix-core"]
    run = kvpatch(*command)
    run.refused(Exit.CONFLICT, "feature stays")
    command += run.advice("--only")
    dry = kvpatch(*command, "--dry-run", "--json").json
    assert snapshot(root) == before
    assert kvpatch(*command, "--json").json == dry | {"dry_run": False}
    assert dry["reverted"] == ["fix-core", "feature"]
    assert states(root) == ["absent", "applied", "absent"]
    assert kvpatch(*command, "--json").json["reverted"] == []
    assert kvpatch("revert", root, "--only", "fix-pool").code == Exit.OK
    assert snapshot(root) == stock


def test_revert_only_keeps_a_users_commits(kvpatch, states, fork):
    kvpatch("apply", fork)
    mine = commit(fork, "Mine", {"mine.txt": "1\n"})
    kvpatch("revert", fork, "--only", "fix-pool")
    assert git(fork, "rev-parse", "HEAD^") == mine
    assert kvpatch("apply", fork, "--json").json["applied"] == ["fix-pool"]
    kvpatch("revert", fork)
    assert holds(fork, STOCK)


def test_revert_only_keeps_what_came_with_vllm(kvpatch, site):
    install(site, STOCK | {"vllm/pool.py": PATCHED["vllm/pool.py"]})
    kvpatch("apply", site)
    report = kvpatch("revert", site, "--only", "fix-pool", "--json").json
    assert (report["reverted"], report["kept"]) == ([], ["fix-pool"])
    assert holds(site, code(PATCHED))


@pytest.mark.parametrize(
    "options, applied",
    [
        ("--only fix-pool", ["fix-pool"]),
        ("--skip fix-pool", ["fix-core", "feature"]),
        ("--only old-both", ["fix-core", "fix-pool", "feature"]),
        ("--skip old-both", ["fix-core"]),
    ],
)
def test_only_a_name_that_is_gone_selects_what_replaces_it(
    kvpatch, site, patches, options, applied
):
    path = patches / "feature.patch"
    path.write_text(path.read_text().replace("old-both", "old-both,\n  fix-pool"))
    run = kvpatch("apply", site, "--json", *options.split())
    assert run.json["applied"] == applied
    assert ("all of fix-pool, which replaces" in run.err) == ("skip old" in options)
    assert kvpatch("status", site, *options.split()).code == Exit.OK


def test_a_split_off_patch_that_was_reverted_stays_off(kvpatch, states, site, patches):
    path = patches / "fix-pool.patch"
    path.write_bytes(path.read_bytes().replace(b"old-pool,", b"fix-core,"))
    kvpatch("apply", site)
    kvpatch("revert", site, "--only", "fix-pool")
    kvpatch("apply", site, "--only", "feature")
    assert states(site) == ["applied", "absent", "applied"]


def test_the_way_to_take_features_off_keeps_a_given_pin(kvpatch, fork, patches):
    git(fork, "am", *(patches / f"{name}.patch" for name in NAMES))
    git(fork, "tag", "v1.1.0")
    run = kvpatch("apply", fork, "--fixes", "--pin", "1.0.0")
    assert kvpatch(*run.advice("kvpatch revert")[1:]).code == Exit.OK
    assert not (fork / "vllm/fine").exists()
