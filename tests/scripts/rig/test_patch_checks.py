"""The patches and lint stages, on a toy release, fail the patches that they should."""

import hashlib
import subprocess
import sys
import tarfile

import pytest

from kvpatch.git import Git
from kvpatch.maintainer.work import export_series, import_series
from kvpatch.pins import Pin
from rig.paths import SCRIPTS

pytestmark = pytest.mark.needs_vllm  # The stages need its libraries.

CODE = "vllm/__init__.py"
TESTS = "tests/test_toy.py"
RELEASE = {
    "pyproject.toml": "[tool.ruff.lint]\nselect = ['F']\n",
    CODE: "import os\n\nA = 0\n\n\n\n\n\n\n\nB = 0\n",
    TESTS: "import vllm\n\n\ndef test_old():\n    assert vllm\n",
    "tests/test_other.py": "import vllm\n",
}
# A stage forks, so it runs in an interpreter that has not imported vLLM.
STAGE = """
import sys
from pathlib import Path
from kvpatch.pins import get_pin
from rig.checks import lint, patches
patches.SCRATCH = Path(sys.argv[2])
pin = get_pin()
if sys.argv[1] == "lint":
    result = lint.check_series(pin, pin.work_tree)
elif sys.argv[1] == "tip":
    result = patches.check_at_tip(pin.work_tree)
else:
    result = patches.check(pin)
print("verdict:", *result.failures, sep="\\n")
"""


class Toy:
    def __init__(self, folder):
        self.folder = folder
        for name, text in RELEASE.items():
            (folder / "vllm-1.0" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "vllm-1.0" / name).write_text(text)
        sdist = folder / "cache/sdists/vllm-1.0.tar.gz"
        sdist.parent.mkdir(parents=True)
        with tarfile.open(sdist, "w:gz") as tar:
            tar.add(folder / "vllm-1.0", "vllm-1.0")
        digest = hashlib.sha256(sdist.read_bytes()).hexdigest()
        (folder / "patches").mkdir()
        (folder / "patches/pins").write_text(f"1.0 {digest}\n")
        self.pin = Pin("1.0", digest, folder / "patches/v1.0")
        self.git = Git(import_series(self.pin))

    def patch(self, name, old, new, asserts=None, tests=TESTS, trailer=""):
        code = self.git.cwd / CODE
        code.write_text(code.read_text().replace(old, new))
        if asserts:
            with (self.git.cwd / tests).open("a") as file:
                file.write(f"\n\ndef test_{name}():\n    assert {asserts}\n")
        self.git("commit", "-am", f"Change {name}\n\n{trailer}Patch-Name: {name}")
        export_series(self.pin)

    def failures(self, stage):
        run = subprocess.run(
            [sys.executable, "-c", STAGE, stage, self.folder / "scratch"],
            cwd=SCRIPTS,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stderr
        return run.stdout.rpartition("verdict:")[2].strip()


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setenv("KVPATCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KVPATCH_PATCHES", str(tmp_path / "patches"))
    return Toy(tmp_path)


def test_only_unproven_patches_fail(toy):
    other = "tests/test_other.py"
    toy.patch("good", "A = 0", "A = 10", "vllm.A == 10")
    toy.patch("hidden", "B = 0", "B = A", "vllm.B == 10", tests=other)
    toy.patch("idle", "A = 10", "A = 5 + 5", "vllm.A", trailer="Requires: good\n")
    toy.patch("untested", "B = A", "B = +A")
    assert toy.failures("patches").splitlines() == [
        "idle: its tests all pass without its code",
        "untested: adds no test",
        f"hidden, with only what it requires: {other}::test_hidden fails",
    ]


def test_lint_judges_added_lines_alone(toy):
    toy.patch("clean", "A = 0", "A = 1")
    assert toy.failures("lint") == ""
    toy.patch("untidy", "B = 0", "B: str=0\nimport re")
    failures = toy.failures("lint")
    assert "`re` imported but unused" in failures
    assert "`os`" not in failures
    assert "ruff format would change this" in failures
    assert "Incompatible types in assignment" in failures


def test_lint_finds_names_that_are_gone_or_defined_twice(toy):
    twice = "class C:\n    def f(self): ...\n    def f(self):\n        self.gone()\n"
    toy.patch("hiding", "B = 0\n", twice)
    failures = toy.failures("lint")
    assert "defines C.f twice" in failures and "uses gone" in failures


def test_the_whole_series_must_pass_each_patchs_tests(toy):
    toy.patch("first", "A = 0", "A = 10", "vllm.A == 10")
    assert toy.failures("tip") == ""
    toy.patch("second", "A = 10", "A = 200")
    assert toy.failures("tip") == f"the series: {TESTS}::test_first fails"
