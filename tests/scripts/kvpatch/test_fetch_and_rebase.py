"""Downloads, from a package index that the test serves, and moving to a new pin."""

import hashlib
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from tiny_vllm import (
    NAMES,
    PATCHED,
    STOCK,
    commit,
    git,
    holds,
    lines,
    sdist,
    snapshot,
    write,
)

from kvpatch import fetch
from kvpatch.check.probes.registry import Kind, Probe, Result
from kvpatch.check.run import Finding
from kvpatch.errors import Exit
from kvpatch.maintainer import commands


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture
def publish(home, monkeypatch):
    """Serve an index, and return a function that puts an sdist on it."""
    folder = home / "index/vllm"
    folder.mkdir(parents=True)
    server = HTTPServer(
        ("127.0.0.1", 0), partial(QuietHandler, directory=folder.parent)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setenv("PIP_INDEX_URL", url)
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def add(version, data):
        name = f"vllm-{version}.tar.gz"
        (folder / name).write_bytes(data)
        link = f'<a href="{name}#sha256={hashlib.sha256(data).hexdigest()}">{name}</a>'
        (folder / "index.html").write_text(link)
        return url

    yield add
    server.shutdown()
    server.server_close()


@pytest.fixture
def cached(home):
    return home / "cache/sdists/vllm-1.0.0.tar.gz"


def test_fetch_uses_the_index_in_pips_config(kvpatch, publish, cached, monkeypatch):
    release = cached.read_bytes()
    cached.write_bytes(b"cut short")
    config = cached.parents[2] / "pip.conf"
    others = "extra-index-url =\nfind-links =\nno-index = false\n"
    config.write_text(f"[global]\nindex-url = {publish('1.0.0', release)}\n{others}")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    monkeypatch.delenv("PIP_INDEX_URL")
    assert fetch.pip_settings()["index-url"].startswith("http://127.0.0.1:")
    assert kvpatch("fetch").out == f"{cached}\n"
    assert cached.read_bytes() == release
    assert kvpatch("fetch").err == ""


@pytest.mark.parametrize("setting", ["extra index", "page of links", "folder of links"])
def test_fetch_looks_wherever_pip_would(
    kvpatch, publish, cached, home, monkeypatch, setting
):
    release = cached.read_bytes()
    cached.unlink()
    url = publish("1.0.0", release)
    monkeypatch.setenv("PIP_INDEX_URL", f"{url}empty/")
    if setting == "extra index":
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{url}other/ {url}")
    else:
        links = f"{url}vllm/" if "page" in setting else (home / "index/vllm").as_uri()
        monkeypatch.setenv("PIP_FIND_LINKS", links)
        monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert kvpatch("fetch").code == Exit.OK
    assert cached.read_bytes() == release


def test_no_index_means_no_download(kvpatch, publish, cached, monkeypatch):
    release = cached.read_bytes()
    cached.unlink()
    publish("1.0.0", release)
    monkeypatch.setenv("PIP_NO_INDEX", "true")
    run = kvpatch("fetch")
    assert run.code == Exit.ENVIRONMENT
    assert "no-index" in run.err and f"put the file at {cached}" in run.err
    cached.write_bytes(release)
    assert kvpatch("fetch").code == Exit.OK


def test_a_wrong_checksum_keeps_nothing(kvpatch, publish, cached):
    cached.unlink()
    publish("1.0.0", b"something else")
    run = kvpatch("fetch")
    assert run.code == Exit.ENVIRONMENT
    assert "sha256" in run.err.splitlines()[-1]
    assert list(cached.parent.iterdir()) == []


def test_no_network_says_where_to_put_the_file(kvpatch, cached, monkeypatch):
    cached.unlink()
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        port = refusing.getsockname()[1]
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hush@127.0.0.1:{port}/")
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        run = kvpatch("fetch")
    assert run.code == Exit.ENVIRONMENT
    assert f"put the file at {cached}" in run.err.splitlines()[-1]
    assert "hush" not in run.err


@pytest.fixture
def findings(monkeypatch):
    """Stand in for the probes: the tiny release has nothing that they could run."""
    answers = [
        ("fix-core", Result.ABSENT),
        ("fix-core", Result.PRESENT),
        ("fix-pool", Result.ABSENT),
        ("feature", Result.ABSENT),
        ("feature", Result.UNKNOWN),
    ]
    found = [Finding(Probe("", Kind.FAULT, "", (n,), None), r, "") for n, r in answers]
    monkeypatch.setattr(commands, "run_probes", lambda target, probes: found)


def test_a_clean_rebase_writes_the_pin(kvpatch, publish, findings, patches, home):
    upstream = {path: PATCHED[path] for path in ("vllm/pool.py", "docs/pool.md")}
    release = sdist("1.1.0", STOCK | upstream | {"vllm/core.py": lines("a", a8=5)})
    publish("1.1.0", release)
    old = snapshot(patches)
    report = kvpatch("rebase", "1.1.0", "--json").json
    assert report["dropped"] == ["fix-pool"]
    assert report["unknown"] == ["fix-pool", "feature"]  # The first has no test.
    row = patches.with_name("pins").read_text().splitlines()[-1]
    assert row.split() == ["1.1.0", hashlib.sha256(release).hexdigest(), "full"]
    listed = kvpatch("list", "--pin", "1.1.0", "--json").json["patches"]
    assert [patch["name"] for patch in listed] == ["fix-core", "feature"]
    merged = {"vllm/core.py": lines("a", a8=5, a10=2, a25=2)}
    assert holds(home / "project/.work/v1.1.0", merged)
    assert snapshot(patches) == old
    kvpatch("rebase", "1.1.0").refused(Exit.USAGE, "already has a series")


RUN_PYTEST_IN_THE_TREE = """
import os, sys
os.chdir(os.path.dirname(__file__) + "/../.work/v" + sys.argv[2])
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
os.execl(sys.executable, sys.executable, "-Bm", "pytest", *sys.argv[4:])
"""
OWN_TEST = "def test_pool():\n    assert 'b20 = 1' in open('vllm/pool.py').read()\n"


@pytest.mark.parametrize("fixed, verdict", [(1, "no_longer_needed"), (0, "tests_fail")])
def test_a_patch_is_needless_only_if_its_own_tests_pass_on_the_new_stock(
    kvpatch, publish, findings, home, fixed, verdict
):
    work = Path(kvpatch("import").out.strip())
    git(work, "reset", "--quiet", "--hard", "stock")
    files = {"vllm/pool.py": lines("b", b20=1), "tests/test_pool.py": OWN_TEST}
    commit(work, "Mend\n\nPatch-Name: fix-pool", files)
    kvpatch("export")
    write(home / "project", {"scripts/test": RUN_PYTEST_IN_THE_TREE})
    publish("1.1.0", sdist("1.1.0", STOCK | {"vllm/pool.py": lines("b", b20=fixed)}))
    report = kvpatch("rebase", "1.1.0", "--json").json
    assert (
        report[verdict]
        == ["fix-pool"]
        == report["no_longer_needed"] + report["tests_fail"]
    )
    assert holds(home / "project/.work/v1.1.0", files)


def test_a_conflict_is_finished_with_git(kvpatch, publish, findings, home):
    publish("1.1.0", sdist("1.1.0", STOCK | {"vllm/pool.py": lines("b", b10=9)}))
    run = kvpatch("rebase", "1.1.0", "--json")
    assert run.code == Exit.CONFLICT
    assert (run.json["stopped_at"], run.json["dropped"]) == ("fix-pool", [])
    assert run.json["conflicts"] == ["vllm/pool.py"]
    for command in ("export", "import"):
        kvpatch(command, "--pin", "1.1.0").refused(Exit.CONFLICT, "git rebase")
    kvpatch("rebase", "1.1.0").refused(Exit.CONFLICT, "has work in it")

    work = home / "project/.work/v1.1.0"
    write(work, {"vllm/pool.py": lines("b", b10=10)})
    git(work, "add", "vllm/pool.py")
    git(work, "-c", "core.editor=true", "rebase", "--continue")
    assert kvpatch("export", "--pin", "1.1.0").code == Exit.OK
    listed = kvpatch("list", "--pin", "1.1.0", "--json").json["patches"]
    assert [patch["name"] for patch in listed] == NAMES


def test_a_release_that_cannot_be_had_adds_no_pin(kvpatch, publish, home):
    publish("1.1.0", sdist("1.1.0", STOCK))
    before = snapshot(home / "project")
    assert kvpatch("rebase", "1.2.0").code == Exit.UNSUPPORTED
    assert kvpatch("rebase", "1.1.0", "--sha256", "0" * 64).code == Exit.ENVIRONMENT
    assert snapshot(home / "project") == before
