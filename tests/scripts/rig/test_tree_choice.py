"""A run imports the tree that it names, and notices when it has another."""

import subprocess
import sys

import pytest

from rig import environment


@pytest.fixture
def run(tmp_path):
    for name in ("chosen", "other"):
        (tmp_path / name / "vllm").mkdir(parents=True)
        (tmp_path / name / "vllm/__init__.py").write_text(f"NAME = {name!r}")

    def run(code, tree):
        return subprocess.run(
            [sys.executable, "-c", code],
            cwd=tmp_path / "other",
            env=environment.for_child(tree and tmp_path / tree),
            capture_output=True,
            text=True,
        )

    return run


def test_the_working_folder_does_not_shadow_the_tree(run):
    assert run("import vllm; print(vllm.NAME)", "chosen").stdout == "chosen\n"


def test_a_missing_tree_does_not_fall_back(run):
    assert "holds no vLLM" in run("import vllm", "absent").stderr


def test_an_earlier_import_of_another_tree_is_refused(run):
    code = "import vllm, rig.environment as e; e.activate(e.Path('../chosen'))"
    assert "not the vLLM in" in run(code, None).stderr
