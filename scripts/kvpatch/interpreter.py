"""Run one of this package's functions in vLLM's interpreter, and get its answers."""

import contextlib
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import IO, Any

from kvpatch.errors import Exit, KvpatchError

# That interpreter gets our package alone, never the folder around it, which may
# hold another vLLM or other versions of its dependencies. Importing vLLM makes many
# objects and little garbage, so rarer collections save a fifth of its time.
_BOOTSTRAP = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import gc, importlib.util
gc.set_threshold(200_000)
package, module, function, *arguments = sys.argv[1:]
spec = importlib.util.spec_from_file_location("kvpatch", package)
sys.modules["kvpatch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["kvpatch"])
getattr(importlib.import_module(module), function)(*arguments)
gc.freeze()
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
_ANSWER, _ERROR, _END = "answer", "error", "end"


def command(python: str, function: str, *arguments: str | Path) -> list[str | Path]:
    """`function` is a dotted name. It gets the arguments as strings."""
    package = Path(__file__).with_name("__init__.py")
    return [python, "-c", _BOOTSTRAP, package, *function.rsplit(".", 1), *arguments]


def answers(
    python: str,
    function: str,
    *arguments: object,
    environment: Mapping[str, str],
    timeout: float | None = None,
    quiet: bool = False,
) -> Iterator[Any]:
    """Yield what the generator with that dotted name yields, as soon as it does.

    Raises its KvpatchError, or one that says why it did not get to its end. If
    `quiet`, its last line on stderr is part of that, and the user sees no other.
    No process of its outlives the iteration.
    """
    with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder:
        call, log = Path(folder, "call"), Path(folder, "stderr")
        call.write_bytes(pickle.dumps((function, arguments), _PROTOCOL))
        scratch = {"VLLM_CACHE_ROOT": folder, "TMPDIR": folder}
        reading, writing = os.pipe()
        with open(writing, "wb"), log.open("wb") as stderr:
            process = subprocess.Popen(
                command(python, f"{__name__}.serve", call, str(writing)),
                env={**environment, **ENVIRONMENT, **scratch},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr if quiet else None,
                pass_fds=[writing],
                start_new_session=True,
            )
        with _supervised(process, timeout) as expired, open(reading, "rb") as pipe:
            for kind, content in _messages(pipe):
                if kind == _END:
                    return
                if kind == _ERROR:
                    raise KvpatchError(*content)
                yield content
        if expired.is_set():
            raise KvpatchError(Exit.ENVIRONMENT, f"no answer within {timeout:g} s")
        last = log.read_text(errors="replace").strip().splitlines()[-1:]
        why = [f"Python exited with status {process.returncode}", *last]
        raise KvpatchError(Exit.ENVIRONMENT, ": ".join(why))


@contextlib.contextmanager
def _supervised(
    process: "subprocess.Popen[bytes]", timeout: float | None
) -> Iterator[threading.Event]:
    """Kill the process and its forks at the end, or sooner and set the event."""
    expired = threading.Event()

    def kill() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def expire() -> None:
        expired.set()
        kill()

    timer = threading.Timer(timeout or 0, expire)
    if timeout is not None and timeout < threading.TIMEOUT_MAX:
        timer.start()
    try:
        yield expired
    finally:
        timer.cancel()
        kill()
        process.wait()


def _messages(pipe: IO[bytes]) -> Iterator[tuple[str, Any]]:
    """A process that dies may leave half of one."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)


def serve(call: str, descriptor: str) -> None:
    """The other end of `answers`."""
    pipe = open(int(descriptor), "wb", closefd=False)  # noqa: SIM115
    # The pipe must close when this process dies, whatever it has started.
    os.set_inheritable(pipe.fileno(), False)
    null = os.open(os.devnull, os.O_WRONLY)
    os.register_at_fork(after_in_child=lambda: os.dup2(null, pipe.fileno()))

    def send(kind: str, content: object) -> None:
        pipe.write(pickle.dumps((kind, content), _PROTOCOL))
        pipe.flush()

    function, arguments = pickle.loads(Path(call).read_bytes())
    module, name = function.rsplit(".", 1)
    try:
        for answer in getattr(importlib.import_module(module), name)(*arguments):
            send(_ANSWER, answer)
        send(_END, None)
    except KvpatchError as error:
        send(_ERROR, (error.code, str(error)))
    except ImportError as error:
        advice = "name an interpreter that has vLLM's dependencies with --python"
        send(_ERROR, (Exit.ENVIRONMENT, f"{sys.executable}: {error}: {advice}"))
    except BrokenExecutor:
        message = "a process that had loaded vLLM died: it may have run out of memory"
        send(_ERROR, (Exit.ENVIRONMENT, message))
