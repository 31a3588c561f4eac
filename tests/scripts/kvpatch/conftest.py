"""A project with a tiny release and series, and ways to run kvpatch on it."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass

import pytest
from tiny_vllm import PATCHES, ROOT, STOCK, VERSION, commit, git, install, sdist

from kvpatch.cli import main
from rig.paths import bytecode_dir

BYTECODE = str(bytecode_dir())
# These are slower once another test has imported vLLM into this process: the first
# can't fork it, and for the others hypothesis parses every module that is loaded.
FIRST = (
    "test_advise_models.py",
    "test_traffic_formats.py",
    "test_traffic_yardsticks.py",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in FIRST)


def isolate(patch, folder):
    """Point kvpatch and git at `folder`, and at nothing of the developer's."""
    for name in list(os.environ):
        if name.startswith(("GIT_", "PIP_")) or name in ("PYTHONPATH", "EMAIL"):
            patch.delenv(name)
    patch.setenv("KVPATCH_PATCHES", str(folder / "project/patches"))
    patch.setenv("KVPATCH_CACHE", str(folder / "cache"))
    patch.setenv("GIT_CONFIG_GLOBAL", str(folder / "gitconfig"))
    patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    patch.setenv("PIP_CONFIG_FILE", os.devnull)
    patch.setenv("PIP_NO_INDEX", "1")


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    (folder / "gitconfig").write_text(
        "[user]\nname = User\nemail = u@example.invalid\n"
    )
    release = sdist(VERSION, STOCK)
    (folder / "cache/sdists").mkdir(parents=True)
    (folder / f"cache/sdists/vllm-{VERSION}.tar.gz").write_bytes(release)
    (folder / "project/patches").mkdir(parents=True)
    row = f"{VERSION} {hashlib.sha256(release).hexdigest()}\n"
    (folder / "project/patches/pins").write_text(row)
    work = folder / f"project/.work/v{VERSION}"
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, folder)
        assert main(["import"]) == 0
        for name, (message, files) in PATCHES.items():
            commit(work, f"{message}\nPatch-Name: {name}", files)
        assert main(["export"]) == 0
        shutil.rmtree(work.parent)
        git(folder, "init", "--quiet", "--template=", "--initial-branch=main", "fork")
        commit(folder / "fork", "Release", STOCK)
        git(folder / "fork", "tag", f"v{VERSION}")
    return folder


@pytest.fixture
def home(template, tmp_path, monkeypatch):
    """A private copy of everything. Its path has a space, as users' paths do."""
    folder = tmp_path / "my home"
    shutil.copytree(template, folder)
    isolate(monkeypatch, folder)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def patches(home):
    return home / f"project/patches/v{VERSION}"


@pytest.fixture
def next_pin(patches):
    """1.1.0 has the same series."""
    shutil.copytree(patches, patches.with_name("v1.1.0"))
    pins = patches.with_name("pins")
    pins.write_text(pins.read_text() + pins.read_text().replace("1.0.0", "1.1.0"))


@pytest.fixture
def site(home):
    return install(home / "site")


@pytest.fixture
def fork(home):
    return home / "fork"


@pytest.fixture
def env(home):
    """An empty virtual environment: its folder, interpreter and site-packages."""
    venv.create(home / "env", symlinks=True)
    return home / "env", home / "env/bin/python", *home.glob("env/lib/*/site-packages")


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def advice(self, start):
        """The words of the one command or option in backquotes that starts so."""
        (quoted,) = re.findall(rf"`({start}[^`]*)`", self.out + self.err)
        return shlex.split(quoted)

    def refused(self, code, *words):
        """Assert a failure with this exit code and one line that has these words."""
        assert self.code == code, self
        (line,) = self.err.splitlines()
        assert all(word in line for word in words), line


@pytest.fixture
def kvpatch(home, capsys):
    def run(*args):
        capsys.readouterr()
        return Run(main([str(arg) for arg in args]), *capsys.readouterr())

    return run


@pytest.fixture
def states(kvpatch):
    def run(*args):
        report = kvpatch("status", "--json", *args).json
        return [patch["state"] for patch in report["patches"]]

    return run


@pytest.fixture
def spawn(home):
    """Start kvpatch as a process of its own."""
    paths = {"PYTHONPATH": str(ROOT / "scripts"), "PYTHONPYCACHEPREFIX": BYTECODE}

    def start(*args, env=(), **options):
        return subprocess.Popen(
            [sys.executable, "-B", "-m", "kvpatch", *args],
            env=os.environ | paths | dict(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    return start
