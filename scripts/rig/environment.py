"""The environment in which a vLLM source tree runs on a CPU, offline."""

import atexit
import gc
import os
import sys
from pathlib import Path
from unittest import mock

from kvpatch import side
from kvpatch.files import cache_dir
from rig import bootstrap, hub, overlay
from rig.paths import SCRIPTS, bytecode_dir

_LIBRARIES = (
    "torch._inductor.pattern_matcher",
    "torch.distributed.tensor",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.processing_auto",
    "transformers.models.auto.tokenization_auto",
    "aiohttp",
    "anthropic",
    "compressed_tensors",
    "mistral_common.tokens.tokenizers.mistral",
    "openai.types.chat",
    "openai.types.responses",
    "openai_harmony",
    "xgrammar",
    "pytest",
)


def variables(tree: Path | None, kernels: Path | None = None) -> dict[str, str]:
    """The variables that choose `tree`. With `kernels`, its engine can start."""
    cache = cache_dir()
    path = [SCRIPTS / "rig" / "startup", SCRIPTS, *([tree] if tree else [])]
    return {
        overlay.TREE_VARIABLE: str(tree or ""),
        overlay.KERNELS_VARIABLE: str(kernels or ""),
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(bytecode_dir()),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CACHE_ROOT": str(cache / "vllm"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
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
    """The whole environment for a child process that imports `tree`."""
    return {**os.environ, **variables(tree, kernels)}


def activate(tree: Path, kernels: Path | None = None) -> None:
    """Make this process, and its children, import vLLM from `tree`."""
    os.environ.update(variables(tree, kernels))
    bootstrap.cache_bytecode()
    sys.path.append(str(tree))  # For the release's package metadata.
    overlay.install()
    overlay.assert_tree()


def side_on(tree: Path) -> side.Side:
    """Return a process that imports vLLM from `tree`."""
    process = side.Side()
    process.call(activate, tree)
    return process


def send_output_to(log: Path) -> None:
    """Append all that this process and its children print to `log`."""
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # Fresh objects: the old ones may be a parent's pytest capture.
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115


def preload() -> None:
    """Import the libraries under vLLM, but not vLLM, for forks to share."""
    # Some of them read the offline and thread settings as they load, and Triton
    # decides then whether its own library can be interpreted.
    with mock.patch.dict(os.environ, variables(None), TRITON_INTERPRET="1"):
        side.preload(*_LIBRARIES)
    # Forks then neither scan nor copy these objects.
    gc.freeze()
    atexit.register(gc.unfreeze)
