"""One process that has imported vLLM as `advise` does, for several test files."""

import atexit
import functools
import gc
import os
import sys
from pathlib import Path

import pytest

from kvpatch import side
from kvpatch.advise import trials
from kvpatch.sim.capabilities import vllm
from kvpatch.traffic.flags import parse_flags
from rig import overlay
from rig.paths import SCRIPTS, bytecode_dir

ENVIRONMENT = {
    "PYTHONPATH": str(SCRIPTS),
    "PYTHONPYCACHEPREFIX": str(bytecode_dir()),
    "PYTHONDONTWRITEBYTECODE": "",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}


def become_a_side(root, cache):
    gc.disable()
    os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=cache)
    # A user has none of the rig's edits to vLLM.
    sys.meta_path[:] = [f for f in sys.meta_path if f.__module__ != overlay.__name__]
    # The hardest case: a CPU build, for which vLLM turns Triton off.
    info = Path(cache, "vllm-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
    sys.path.insert(0, cache)
    trials.import_vllm(root, {}, "gpu")
    parse_flags("none", [], strict=True)
    # What every fork would import again.
    for shared in ("v1.executor.ray_utils", "v1.worker.gpu.attn_utils"):
        vllm(shared)
    vllm("model_executor.layers.quantization").get_quantization_config("fp8")


def in_a_fork(function, *args):
    return side.map_in_forks(lambda _: function(*args), [None])[0]


@functools.cache
def _pool(tree, folder):
    pool = side.Side()
    atexit.register(pool.shutdown)
    cache = folder / "cache of a side"
    cache.mkdir()
    pool.submit(become_a_side, str(tree), str(cache)).result()
    return pool


@pytest.fixture(scope="module")
def the_side(tree, tmp_path_factory):
    return _pool(tree, tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def on_a_side(tree, tmp_path_factory):
    """Runs each function in a fork of that process."""
    pool = _pool(tree, tmp_path_factory.getbasetemp())
    return lambda *call: pool.submit(in_a_fork, *call).result()
