"""Runs recorded page copies through that tree's copy routine on a CUDA GPU.

usage: replay_copies.py RECORDING.json

It needs torch and Triton but no vLLM install, so the routine is lifted out of
the recorded source of vllm/v1/worker/utils.py.
"""

import ast
import json
import runpy
import sys
import tempfile
from pathlib import Path

import torch

PRELUDE = """
from __future__ import annotations
import numpy as np, torch, triton, triton.language as tl
def async_tensor_h2d(array, device):
    return torch.from_numpy(array).contiguous().to(device)
"""
LAYERS, HEADS, TOKENS, WIDTH = 3, 2, 128, 64


def copy_routine(source, folder):
    functions = [
        ast.unparse(node)
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef) and "copy" in node.name
    ]
    module = Path(folder, "page_copy.py")  # Triton reads kernels from a file.
    module.write_text(PRELUDE + "\n".join(functions))
    return runpy.run_path(str(module))["copy_kv_cache_blocks_inplace"]


def storages(blocks, dtype, kv_outermost):
    """Name -> one view a layer, for each way that the runner lays a cache out."""

    def noise(*shape):
        size = (*shape[:-1], shape[-1] * dtype.itemsize)
        return torch.randint(256, size, dtype=torch.uint8, device="cuda").view(dtype)

    page = HEADS, TOKENS, WIDTH
    layouts = {
        "a tensor a layer": [noise(blocks, *page) for _ in range(LAYERS)],
        "kernel blocks": [noise(blocks * 4, HEADS, TOKENS // 4, WIDTH)],
        "block outermost": list(noise(blocks, LAYERS, *page).unbind(1)),
    }
    if kv_outermost:
        layouts["K and V outermost"] = [noise(2, blocks, *page).transpose(0, 1)]
    return layouts


def main(recording):
    data = json.loads(recording.read_text())
    steps = data["steps"]
    assert steps, "the recording has no copies"
    blocks = 1 + max(block for step in steps for pair in step for block in pair)
    with tempfile.TemporaryDirectory() as folder:
        copy = copy_routine(data["worker_source"], folder)
        for dtype in (torch.bfloat16, torch.float8_e4m3fn):
            for name, caches in storages(blocks, dtype, data["kv_outermost"]).items():
                pages = [c.view(torch.uint8).unflatten(0, (blocks, -1)) for c in caches]
                for copies in steps:
                    for layer in pages:
                        layer.random_(256)
                    expected = [layer.clone() for layer in pages]
                    for layer in expected:
                        for source, target in copies:
                            layer[target] = layer[source]
                    copy(caches, blocks, copies)
                    assert all(map(torch.equal, pages, expected)), (name, copies)
                print(f"{dtype}, {name}: every byte is right")
    total = sum(map(len, steps))
    print(f"{total} copies in {len(steps)} steps on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
