"""kvpatch as users install it: with pip, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest
from tiny_vllm import PATCHED, ROOT, code, git, holds, install, snapshot

from kvpatch.pins import get_pin


def pip(*args):
    env = os.environ | {"PYTHONPATH": ""}  # Or the tree under test counts as installed.
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *args], check=True, env=env)


@pytest.fixture(scope="module")
def clone(template, tmp_path_factory):
    """The project as a repository, carrying the tiny series."""
    repo = tmp_path_factory.mktemp("clone")
    ignore = shutil.ignore_patterns("__pycache__")
    for name in ("scripts", "vllm"):
        shutil.copytree(ROOT / name, repo / name, ignore=ignore)
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, repo)
    shutil.copytree(template / "project/patches", repo / "patches")
    git(repo, "init", "--quiet")
    git(repo, "add", "--all")
    identity = ["-c", "user.name=User", "-c", "user.email=u@example.invalid"]
    git(repo, *identity, "commit", "--quiet", "--no-gpg-sign", "-m", "All")
    return repo


@pytest.fixture(scope="module")
def bare_env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("env")
    venv.create(folder, symlinks=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_the_installed_tool_patches_its_environment(source, clone, bare_env, tmp_path):
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        top = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
        assert top == {"kvpatch"}
    python = bare_env / "bin/python"
    pip("--python", python, "install", "--no-compile", requirement)
    (site,) = bare_env.glob("lib/*/site-packages")
    assert not (site / "torch").exists()
    install(site)

    def kvpatch(*args):
        command = [bare_env / "bin/kvpatch", *args]
        env = {"PATH": shutil.which("git").removesuffix("/git")}
        return subprocess.run(command, cwd=tmp_path, env=env).returncode

    assert [kvpatch(command) for command in ("status", "apply", "status")] == [1, 0, 0]
    assert holds(site, code(PATCHED))
    assert [kvpatch(command) for command in ("check", "import", "revert")] == [7, 2, 0]
    shutil.rmtree(site / "kvpatch")
    shutil.rmtree(*site.glob("vllm_kv_patches-*"))


@pytest.mark.slow
@pytest.mark.needs_vllm
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_the_installed_tool_patches_the_real_wheel(source, tmp_path):
    version, requirement = get_pin().version, f"git+{ROOT.as_uri()}"
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", symlinks=True)
    install = ["--python", tmp_path / "env/bin/python", "install", "--no-compile"]
    pip(*install, requirement)
    pip(*install, "--no-deps", "--only-binary=vllm", f"vllm=={version}")
    (core,) = tmp_path.glob("env/lib/*/site-packages/vllm/v1")
    stock = snapshot(core)

    def kvpatch(command):
        program = tmp_path / "env/bin/kvpatch"
        env = {"PATH": shutil.which("git").removesuffix("/git")}
        return subprocess.run([program, command], cwd=tmp_path, env=env).returncode

    assert [kvpatch(command) for command in ("status", "apply", "status")] == [1, 0, 0]
    assert snapshot(core) != stock
    assert kvpatch("revert") == 0 and snapshot(core) == stock
    shutil.rmtree(tmp_path / "env")
