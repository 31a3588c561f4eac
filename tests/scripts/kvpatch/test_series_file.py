"""Reading `pins`, `series` and the patches' messages."""

import subprocess
import sys

import pytest
from test_real_series import UPSTREAM_STATUS
from tiny_vllm import NAMES, PATCHED, ROOT, SUBJECTS, code, holds

from kvpatch.errors import Exit

PLAIN = "fix-core.patch\nfix-pool.patch\nfeature.patch\n"


def test_list_says_what_each_patch_is(kvpatch):
    report = kvpatch("list", "--json").json
    assert [patch["subject"] for patch in report["patches"]] == SUBJECTS
    assert [
        (p["name"], p["description"], p["upstream_status"], p["requires"])
        for p in report["patches"]
    ] == [
        ("fix-core", "Why.", "Pending", []),
        ("fix-pool", "Why.", "Fixed upstream in 1.1.0", []),
        ("feature", "Why.", "Pending", ["fix-core"]),
    ]
    assert "requires: fix-core" in kvpatch("list").out
    kvpatch("list", "--pin", "2.0.0").refused(Exit.UNSUPPORTED, "--pin 1.0.0")


def test_list_gives_kinds_and_severities(kvpatch, patches):
    listed = kvpatch("list", "--json").json["patches"]
    assert [(p["kind"], p["severity"]) for p in listed] == [
        ("fix", "wrong-output"),
        ("fix", "crash"),
        ("feature", "feature"),
    ]
    path = patches / "fix-pool.patch"
    path.write_bytes(path.read_bytes().replace(b": crash", b": bad"))
    kvpatch("list").refused(Exit.BAD_SERIES, "fix-pool.patch", "lost-hits")


@pytest.mark.parametrize(
    "name, selected",
    [("old-pool", ["fix-pool"]), ("old-both", NAMES), ("fix-core", NAMES[:1])],
)
def test_a_replaced_name_selects_its_heirs(kvpatch, patches, site, name, selected):
    path = patches / "fix-pool.patch"
    path.write_bytes(path.read_bytes().replace(b"old-pool,", b"old-pool, fix-core,"))
    assert kvpatch("apply", site, "--only", name, "--json").json["applied"] == selected
    assert kvpatch("status", site, "--only", name).code == Exit.OK


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(PLAIN.replace("\n", "\r\n").encode(), id="CRLF"),
        pytest.param(PLAIN.replace("\n", "\r").encode(), id="CR"),
        pytest.param(PLAIN.encode("utf-8-sig"), id="BOM"),
        pytest.param(PLAIN.replace("\n", " # why\n\n\t").encode(), id="comments"),
        pytest.param(PLAIN.strip().encode(), id="no last newline"),
        pytest.param(b"./fix-core.patch\nfix-pool\nfeature\n", id="other spellings"),
    ],
)
def test_a_series_file_as_editors_save_it(kvpatch, patches, data):
    (patches / "series").write_bytes(data)
    assert [p["name"] for p in kvpatch("list", "--json").json["patches"]] == NAMES


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused(kvpatch, patches, encoding):
    (patches / "series").write_text(f"# café\n{PLAIN}", encoding)
    kvpatch("list").refused(Exit.BAD_SERIES, "series is not UTF-8")


def test_a_patch_saved_with_a_bom_applies(kvpatch, patches, site):
    for path in patches.glob("*.patch"):
        path.write_bytes(path.read_bytes().decode().encode("utf-8-sig"))
    assert kvpatch("apply", site).code == Exit.OK
    assert holds(site, code(PATCHED))


def test_a_clone_made_with_autocrlf_applies(kvpatch, patches, site):
    for path in (*patches.iterdir(), patches.with_name("pins")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert kvpatch("apply", site).code == Exit.OK
    assert holds(site, code(PATCHED))
    assert b"\r" not in (site / "vllm/core.py").read_bytes()


@pytest.mark.parametrize(
    "text, words",
    [
        ("fix-core.patch\n\ngone.patch\n", ["series:3", "gone.patch"]),
        ("fix-core.patch\nfix-core\n", ["series:2", "twice"]),
        ("feature.patch\nfix-core.patch\n", ["series:1", "requires fix-core"]),
        ("fix-core.patch fix-pool.patch\n", ["series:1", "one file name a line"]),
        ("../v1.0.0/fix-core.patch\n", ["series:1"]),
    ],
)
def test_a_bad_line_is_named(kvpatch, patches, text, words):
    (patches / "series").write_text(text)
    kvpatch("list").refused(Exit.BAD_SERIES, *words)


@pytest.mark.parametrize("kept", [0, 200, -30])
def test_a_truncated_patch_is_named(kvpatch, patches, site, kept):
    path = patches / "fix-core.patch"
    path.write_bytes(path.read_bytes()[:kept])
    kvpatch("apply", site).refused(Exit.BAD_SERIES, "fix-core.patch")


def test_a_patch_may_be_one_that_is_only_carried(kvpatch, patches):
    path = patches / "fix-core.patch"
    folded = "Not for upstream (only\n  kvpatch reads it)"
    path.write_text(path.read_text().replace("Pending", folded))
    patch = kvpatch("list", "--json").json["patches"][0]
    assert patch["upstream_status"] == "Not for upstream (only kvpatch reads it)"
    assert patch["description"] == "Why."
    assert UPSTREAM_STATUS.fullmatch(patch["upstream_status"])
    assert not UPSTREAM_STATUS.fullmatch("Not for upstream")


def test_a_bad_pin_is_named(kvpatch, patches):
    patches.with_name("pins").write_text("# pins\n1.0.0 abc\n")
    kvpatch("list").refused(Exit.BAD_SERIES, "pins:2", "sha256")


def test_a_patch_that_names_a_file_outside_the_tree_is_refused(kvpatch, site, patches):
    path = patches / "fix-pool.patch"
    path.write_bytes(path.read_bytes().replace(b"/vllm/pool", b"/vllm/../../pool"))
    kvpatch("apply", site).refused(Exit.BAD_SERIES, "outside")


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_a_result_that_cannot_be_printed_is_no_verdict(home):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-Bm", "kvpatch", "list"]
        run = subprocess.run(command, cwd=ROOT / "scripts", stdout=full)
    assert run.returncode == Exit.ENVIRONMENT
