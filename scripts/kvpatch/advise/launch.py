"""Runs one of this package's functions in vLLM's interpreter, and gets its answer."""

import contextlib
import importlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvpatch import interpreter
from kvpatch.advise.job import Job
from kvpatch.errors import Exit, KvpatchError

_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


class _Interrupted(KeyboardInterrupt):
    def __init__(self, so_far: Any) -> None:
        self.so_far = so_far


def _save(job: Job, so_far: Any) -> None:
    """Leave what `call` hands on if it is interrupted."""
    if job.scratch:
        draft = Path(job.scratch, "draft")
        draft.write_text(json.dumps(so_far))
        draft.replace(draft.with_name("so far"))


def call(python: str, function: str, job: Job) -> Any:
    """`function` is `module.name`. It takes the job, and returns what JSON can hold."""
    with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder:
        job = replace(job, scratch=folder)
        Path(folder, "job").write_bytes(pickle.dumps(job, protocol=4))
        device = "cpu" if job.model.device == "cpu" else "cuda"
        own = {
            "VLLM_CACHE_ROOT": folder,
            "TMPDIR": folder,
            "VLLM_TARGET_DEVICE": device,
        }
        process = subprocess.Popen(
            interpreter.command(python, f"{__name__}.serve", function, folder),
            env=os.environ | interpreter.ENVIRONMENT | _ENVIRONMENT | own,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        except KeyboardInterrupt:
            if (so_far := Path(folder, "so far")).exists():
                raise _Interrupted(json.loads(so_far.read_text())) from None
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its forks too.
            process.wait()
        answer = Path(folder, "answer")
        if not answer.exists():
            message = f"{python} exited with status {process.returncode}"
            raise KvpatchError(Exit.ENVIRONMENT, f"{message}: see its output above")
        fields = json.loads(answer.read_text())
    if "error" in fields:
        raise KvpatchError(Exit(fields["code"]), fields["error"])
    return fields["result"]


def serve(function: str, folder: str) -> None:
    sys.dont_write_bytecode |= sys.pycache_prefix is None  # The install stays as it is.
    job = pickle.loads(Path(folder, "job").read_bytes())
    module, name = function.rsplit(".", 1)
    try:
        run = getattr(importlib.import_module(f"kvpatch.{module}"), name)
        answer = {"result": run(job)}
    except KvpatchError as error:
        answer = {"error": str(error), "code": error.code}
    except ImportError as error:
        advice = "name an interpreter that has vLLM's dependencies with --python"
        answer = {"error": f"{sys.executable}: {error}: {advice}"}
        answer["code"] = Exit.ENVIRONMENT
    except BrokenExecutor:
        advice = "if it ran out of memory, lower --max-requests or try fewer --units"
        answer = {"error": f"a process that had loaded vLLM died: {advice}"}
        answer["code"] = Exit.ENVIRONMENT
    Path(folder, "answer").write_text(json.dumps(answer))
    os._exit(0)  # Without waiting for a side that is still at work.
