"""From a bare python3 to the one virtual environment that serves every pin.

This module runs before anything is installed: it imports the standard library
and those parts of kvpatch that need nothing more.
"""

import hashlib
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvpatch.errors import Exit, KvpatchError
from kvpatch.files import locked
from kvpatch.pins import pins_by_age
from rig.paths import SCRIPTS, bytecode_dir, cache_dir

OLDEST_PYTHON = (3, 11)
TORCH = "torch==2.13.0"
UV = "uv==0.13.15"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def enter() -> None:
    """Run this script again inside the environment, setting that up if need be."""
    venv = cache_dir() / "venv"
    stamp = venv / "kvpatch-stamp"
    recipe = repr((TORCH, pins_by_age()[-1].sha256, REQUIREMENTS.read_text()))
    digest = hashlib.sha256(recipe.encode()).hexdigest()

    def ready() -> bool:
        return _python(venv).exists() and stamp.exists() and stamp.read_text() == digest

    if not ready():
        venv.mkdir(parents=True, exist_ok=True)
        with locked(venv):
            if not ready():
                _install(venv)
                stamp.write_text(digest)
    if Path(sys.prefix).resolve() != venv.resolve():
        os.execv(_python(venv), [str(_python(venv)), *sys.argv])
    cache_bytecode()


def cache_bytecode() -> None:
    """Keep bytecode, which halves an import of vLLM, but outside the trees."""
    sys.pycache_prefix = str(bytecode_dir())
    sys.dont_write_bytecode = False


@contextmanager
def step(title: str) -> Iterator[None]:
    """Show a slow piece of set-up, and how long it took."""
    print(f"setup: {title}", file=sys.stderr, flush=True)
    start = time.monotonic()
    yield
    seconds = time.monotonic() - start
    print(f"setup: {title}: done in {seconds:.0f} s", file=sys.stderr, flush=True)


def _python(venv: Path) -> Path:
    return venv / "bin" / "python"


def _install(venv: Path) -> None:
    """Install whatever is missing. An interrupted run goes on from where it was."""
    python = _python(venv)
    pip = (python, "-m", "pip", "--disable-pip-version-check")
    if not (python.exists() and (venv / "bin" / "pip").exists()):
        if sys.version_info[:2] < OLDEST_PYTHON:
            raise KvpatchError(
                Exit.ENVIRONMENT,
                f"vLLM needs Python {OLDEST_PYTHON[0]}.{OLDEST_PYTHON[1]} or later: "
                "run this script with such an interpreter",
            )
        with step(f"creating {venv}"):
            python.unlink(missing_ok=True)
            _run(sys.executable, "-m", "venv", venv)
    # pip, because it finds the build of torch that the user's settings choose.
    with step(f"installing {TORCH}"):
        _run(*pip, "install", "--quiet", "--no-compile", "--no-deps", TORCH, UV)

    index = os.environ.get("PIP_INDEX_URL") or _output(
        *pip, "config", "get", "global.index-url"
    )

    def install(requirements: Path) -> None:
        wanted = (TORCH, "-r", REQUIREMENTS, "-r", requirements)
        uv = (python, "-m", "uv", "pip", "install", "--quiet", "--python", python)
        settings = {"UV_DEFAULT_INDEX": index} if index else {}
        if subprocess.run([*uv, *wanted], env={**settings, **os.environ}).returncode:
            print("setup: uv failed; trying pip, which is slower", file=sys.stderr)
            _run(*pip, "install", "--no-compile", *wanted)

    with step("installing the test tools"):
        install(REQUIREMENTS)
    with step("installing vLLM's requirements"):
        install(_extract_vllm_requirements(venv))


def _extract_vllm_requirements(venv: Path) -> Path:
    fetch = (
        f"import sys; sys.path.insert(0, {str(SCRIPTS)!r}); from rig import bootstrap;"
        "bootstrap.write_vllm_requirements(sys.argv[1])"
    )
    target = venv / "vllm-requirements.txt"
    _run(_python(venv), "-c", fetch, target)
    return target


def write_vllm_requirements(target: str) -> None:
    """Runs inside the environment, which has what a download needs."""
    from kvpatch.fetch import sdist_path

    pin = pins_by_age()[-1]
    try:
        sdist = sdist_path(pin)
    except KvpatchError as error:
        sys.exit(f"kvpatch: {error}")
    with tarfile.open(sdist) as tar:
        file = tar.extractfile(f"vllm-{pin.version}/requirements/common.txt")
        assert file is not None
        Path(target).write_bytes(file.read())


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def _run(*command: str | Path) -> None:
    if subprocess.run(command).returncode:
        print("setup: failed; mend the error above and run again", file=sys.stderr)
        sys.exit(Exit.ENVIRONMENT)
