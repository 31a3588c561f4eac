"""Run one of this package's functions in vLLM's interpreter, and get its answers."""

import contextlib
import math
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import BrokenExecutor
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from kvpatch.errors import KvpatchError, Unavailable

# `-c` puts the current folder first on sys.path, where a vllm/ may lie by chance.
_PRELUDE = "import sys; sys.path[:] = [entry for entry in sys.path if entry]\n"
# That interpreter gets our package alone, never the folder around it, which may
# hold another vLLM or other versions of its dependencies. Importing vLLM makes many
# objects and little garbage, so rarer collections save a fifth of its time.
_BOOTSTRAP = """
import gc, importlib.util
gc.set_threshold(200_000)
spec = importlib.util.spec_from_file_location("kvpatch", sys.argv[1])
sys.modules["kvpatch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["kvpatch"])
importlib.import_module("kvpatch.interpreter").serve(*sys.argv[2:])
"""
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
}
_PROTOCOL = 4
"""Of pickle. The two interpreters may be different versions of Python."""


def evaluate(python: str, module: str, expression: str) -> str:
    """Return a text that `python` computes with one module; empty if it fails."""
    framed = f"b'\\0' + os.fsencode({expression}) + b'\\0'"  # Its start-up may print.
    code = f"{_PRELUDE}import os, {module}; os.write(1, {framed})"
    output = subprocess.run([python, "-c", code], capture_output=True).stdout
    return os.fsdecode(b"".join(output.split(b"\0")[1:2]))


def answers(
    python: str,
    function: str,
    *arguments: object,
    environment: Mapping[str, str],
    timeout: float = math.inf,
    quiet: bool = False,
) -> Iterator[Any]:
    """Yield what the generator named MODULE:NAME yields, as soon as it does.

    Raises its KvpatchError, or one that says why it did not get to its end. If
    `quiet`, its last line on stderr is part of that, and the user sees no other.
    No process of its outlives the iteration.
    """
    deadline = time.monotonic() + timeout
    package = Path(__file__).with_name("__init__.py")
    ours, theirs = Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder, ours:
        call, log = Path(folder, "call"), Path(folder, "stderr")
        call.write_bytes(pickle.dumps((function, arguments), _PROTOCOL))
        scratch = {"VLLM_CACHE_ROOT": folder, "TMPDIR": folder}
        with theirs, log.open("wb") as stderr:
            descriptor = theirs.fileno()
            process = subprocess.Popen(
                [python, "-c", _PRELUDE + _BOOTSTRAP, package, call, str(descriptor)],
                env={**environment, **ENVIRONMENT, **scratch},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr if quiet else None,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        try:
            while time.monotonic() < deadline:
                if not ours.poll(0.1):
                    continue
                if (answer := ours.recv()) is None:
                    return
                if isinstance(answer, KvpatchError):
                    raise answer
                yield answer
            raise Unavailable(f"no answer within {timeout:g} s")
        except (EOFError, OSError):  # It is dying, perhaps in mid-message.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        last = log.read_text(errors="replace").strip().splitlines()[-1:]
        why = [f"Python exited with status {process.returncode}", *last]
        raise Unavailable(": ".join(why))


def serve(call: str, descriptor: str) -> None:
    """The other end of `answers`. The last message is None, or an error."""
    pipe = Connection(int(descriptor), readable=False)
    # The pipe must close when this process dies, whatever it has started.
    os.set_inheritable(pipe.fileno(), False)
    null = os.open(os.devnull, os.O_WRONLY)
    os.register_at_fork(after_in_child=lambda: os.dup2(null, int(descriptor)))
    function, arguments = pickle.loads(Path(call).read_bytes())
    end: KvpatchError | None = None
    try:
        for answer in pkgutil.resolve_name(function)(*arguments):
            pipe.send_bytes(pickle.dumps(answer, _PROTOCOL))
    except KvpatchError as error:
        end = error
    except ImportError as error:
        advice = "name an interpreter that has vLLM's dependencies with --python"
        end = Unavailable(f"{sys.executable}: {error}: {advice}")
    except BrokenExecutor:
        end = Unavailable("a process with vLLM died: it may have run out of memory")
    pipe.send_bytes(pickle.dumps(end, _PROTOCOL))
