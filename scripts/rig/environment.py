"""The environment in which a vLLM source tree runs on a CPU, offline."""

import os
import sys
from pathlib import Path

from rig import hub, overlay
from rig.paths import SCRIPTS, cache_dir


def variables(tree: Path | None, kernels: Path | None = None) -> dict[str, str]:
    """The variables that choose ``tree``. With ``kernels``, its engine can start."""
    cache = cache_dir()
    path = [SCRIPTS / "rig" / "startup", SCRIPTS, *([tree] if tree else [])]
    return {
        overlay.TREE_VARIABLE: str(tree or ""),
        overlay.KERNELS_VARIABLE: str(kernels or ""),
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        # Bytecode halves the cost of importing vLLM. Keep it out of the trees.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(cache / "bytecode"),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CACHE_ROOT": str(cache / "vllm"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(hub.home()),
        "HF_HUB_CACHE": str(hub.home() / "hub"),
    }


def for_child(tree: Path | None, kernels: Path | None = None) -> dict[str, str]:
    """The whole environment for a child process that imports ``tree``."""
    return {**os.environ, **variables(tree, kernels)}


def activate(tree: Path, kernels: Path | None = None) -> None:
    """Make this process, and its children, import vLLM from ``tree``."""
    os.environ.update(variables(tree, kernels))
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"]
    sys.dont_write_bytecode = False
    overlay.install()
    overlay.assert_tree()
