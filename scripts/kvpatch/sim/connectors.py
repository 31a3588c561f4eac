"""Where each release keeps the scheduler's side of two real KV connectors."""

from typing import Any

from kvpatch.sim.capabilities import has_module, vllm
from kvpatch.sim.layers import PAGE_BYTES

_PACKAGE = "distributed.kv_transfer.kv_connector.v1"


def mooncake(module: str) -> Any:
    """Return a module of Mooncake's store connector."""
    name = f"{_PACKAGE}.mooncake"
    name += "_store" if has_module(f"{name}_store") else ".store"
    return vllm(f"{name}.{module}")


def simple_offload(num_blocks: int, lazy: bool = False) -> dict[str, Any]:
    """Return Simulator's arguments for simple CPU offload with so many blocks.

    If `lazy`, it stores a block only when the GPU's pool is about to evict it.
    """
    module = vllm(f"{_PACKAGE}.simple_cpu_offload_connector")
    return {
        "connector": module.SimpleCPUOffloadConnector,
        "connector_settings": {
            "cpu_bytes_to_use": num_blocks * PAGE_BYTES,
            "lazy_offload": lazy,
        },
    }
