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
from pathlib import Path
from typing import Any

from kvpatch.advise.job import Job
from kvpatch.errors import Exit, KvpatchError

# That interpreter gets our package alone, never the folder around it, which may
# hold another vLLM or other versions of its dependencies.
_BOOTSTRAP = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
sys.dont_write_bytecode |= sys.pycache_prefix is None
import importlib.util
spec = importlib.util.spec_from_file_location("kvpatch", sys.argv[1])
sys.modules["kvpatch"] = importlib.util.module_from_spec(spec)
from kvpatch.advise.launch import serve
serve(*sys.argv[2:])
"""
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def call(python: str, function: str, job: Job) -> Any:
    """`function` is `module.name`. It takes the job, and returns what JSON can hold."""
    with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder:
        Path(folder, "job").write_bytes(pickle.dumps(job, protocol=4))
        package = Path(__file__).parents[1] / "__init__.py"
        device = "cpu" if job.model.device == "cpu" else "cuda"
        own = {"VLLM_CACHE_ROOT": folder, "VLLM_TARGET_DEVICE": device}
        process = subprocess.Popen(
            [python, "-c", _BOOTSTRAP, package, function, folder],
            env=os.environ | _ENVIRONMENT | own,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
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
    job = pickle.loads(Path(folder, "job").read_bytes())
    module, name = function.split(".")
    try:
        run = getattr(importlib.import_module(f"kvpatch.advise.{module}"), name)
        answer = {"result": run(job)}
    except KvpatchError as error:
        answer = {"error": str(error), "code": error.code}
    except ImportError as error:
        advice = "name an interpreter that has vLLM's dependencies with --python"
        answer = {"error": f"{sys.executable}: {error}: {advice}"}
        answer["code"] = Exit.ENVIRONMENT
    Path(folder, "answer").write_text(json.dumps(answer))
    os._exit(0)  # Without waiting for a side that is still at work.
