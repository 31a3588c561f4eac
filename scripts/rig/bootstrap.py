"""From a bare python3 to the one virtual environment that serves every pin.

This module runs before anything is installed: it imports the standard library
and those parts of kvpatch that need nothing more.
"""

import hashlib
import os
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from kvpatch.errors import Exit, KvpatchError, Unavailable
from kvpatch.fetch import pip_settings
from kvpatch.files import cache_dir, locked
from kvpatch.pins import pins_by_age
from rig.paths import SCRIPTS, bytecode_dir

TORCH = "torch==2.13.0"
UV = "uv==0.13.15"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def launch(main: Callable[[], int]) -> NoReturn:
    """Run one of the scripts. Any signal to stop lets it tidy up, as Ctrl-C does."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(stop, signal.default_int_handler)
    try:
        sys.exit(main())
    except KvpatchError as error:
        print(f"scripts/{Path(sys.argv[0]).name}: {error}", file=sys.stderr)
        sys.exit(error.code)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)


def enter() -> None:
    """Run this script again inside the environment, setting that up if need be."""
    venv = cache_dir() / "venv"
    stamp = venv / "kvpatch-stamp"
    recipe = repr((TORCH, pins_by_age()[-1].sha256, REQUIREMENTS.read_text()))
    digest = hashlib.sha256(recipe.encode()).hexdigest()
    python = venv / "bin" / "python"
    venv.mkdir(parents=True, exist_ok=True)
    with locked(venv):
        if not (python.exists() and stamp.exists() and stamp.read_text() == digest):
            _install(venv, python)
            stamp.write_text(digest)
    if Path(sys.prefix).resolve() != venv.resolve():
        os.execv(python, [str(python), *sys.argv])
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


def _install(venv: Path, python: Path) -> None:
    """Install whatever is missing. An interrupted run goes on from where it was."""
    newest = pins_by_age()[-1].version
    pip = (python, "-m", "pip", "--disable-pip-version-check")
    if not (python.exists() and (venv / "bin" / "pip").exists()):
        if sys.version_info[:2] < (3, 11):
            raise Unavailable("vLLM needs Python 3.11 or later: run this with one")
        with step(f"creating {venv}"):
            python.unlink(missing_ok=True)
            _run(sys.executable, "-m", "venv", venv)
    # pip, because it finds the build of torch that the user's settings choose.
    with step(f"installing {TORCH}"):
        _run(*pip, "install", "--quiet", "--no-compile", "--no-deps", TORCH, UV)

    index = pip_settings().get("index-url")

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
        # Only that interpreter has what a download needs.
        sdist = _run(python, "-m", "kvpatch", "fetch", f"--pin={newest}")
        with tarfile.open(sdist) as tar:
            file = tar.extractfile(f"vllm-{newest}/requirements/common.txt")
            assert file is not None
            (venv / "vllm-requirements.txt").write_bytes(file.read())
        install(venv / "vllm-requirements.txt")


def _run(*command: str | Path) -> str:
    env = os.environ | {"PYTHONPATH": str(SCRIPTS)}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.stderr.write(done.stdout)
        raise Unavailable("the set-up failed: mend the error above and run again")
    return done.stdout.strip()
