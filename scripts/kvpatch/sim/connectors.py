"""Where each release keeps the scheduler's side of the real KV connectors."""

from typing import Any

from kvpatch.sim.capabilities import has_module, vllm
from kvpatch.sim.layers import PAGE_BYTES

_PACKAGE = "distributed.kv_transfer.kv_connector.v1"


def _arguments(module: str, name: str, settings: dict[str, Any]) -> dict[str, Any]:
    connector = getattr(vllm(f"{_PACKAGE}.{module}"), name)
    return {"connector": connector, "connector_settings": settings}


def mooncake(module: str) -> Any:
    """Return a module of Mooncake's store connector."""
    name = f"{_PACKAGE}.mooncake"
    name += "_store" if has_module(f"{name}_store") else ".store"
    return vllm(f"{name}.{module}")


def nixl(**settings: Any) -> dict[str, Any]:
    """Return Simulator's arguments for NIXL, whose scheduler side opens no port."""
    return _arguments("nixl", "NixlConnector", settings)


def transfer_config(
    connector: type, connector_settings: dict[str, Any] | None
) -> dict[str, Any]:
    """Return KVTransferConfig's fields for these arguments of Simulator."""
    return {
        "kv_connector": connector.__name__,
        "kv_connector_module_path": connector.__module__,
        "kv_role": "kv_both",
        "kv_connector_extra_config": connector_settings or {},
    }


def multi(*children: dict[str, Any]) -> dict[str, Any]:
    """Return Simulator's arguments for MultiConnector, from those for each child."""
    configs = [transfer_config(**child) for child in children]
    return _arguments("multi_connector", "MultiConnector", {"connectors": configs})


def cpu_offload(
    num_chunks: int | None = None, blocks_per_chunk: int = 1, **settings: Any
) -> dict[str, Any]:
    """Return Simulator's arguments for OffloadingConnector and its CPU tier.

    A chunk holds `blocks_per_chunk` blocks of one group. `num_chunks` counts those
    of a `Layout`'s groups; for a real model's, give `cpu_bytes_to_use` instead.
    `settings` go into `kv_connector_extra_config`.
    """
    if (num_chunks is None) != ("cpu_bytes_to_use" in settings):
        raise ValueError("Give the tier's size as num_chunks or as cpu_bytes_to_use.")
    if num_chunks is not None:
        settings["cpu_bytes_to_use"] = num_chunks * blocks_per_chunk * PAGE_BYTES
    if blocks_per_chunk != 1:
        settings["blocks_per_chunk"] = blocks_per_chunk
    return _arguments("offloading_connector", "OffloadingConnector", settings)


def offloads(scheduler: Any) -> bool:
    """Whether the scheduler's connector is an OffloadingConnector."""
    if scheduler.connector is None:
        return False
    module = vllm(f"{_PACKAGE}.offloading_connector")
    return isinstance(scheduler.connector, module.OffloadingConnector)


def offload_report(
    scheduler: Any, loads: dict[int, Any], stores: dict[int, Any]
) -> Any:
    """Return what the workers say when these jobs of OffloadingConnector are done."""
    if not loads and not stores:
        return None
    workers = scheduler.vllm_config.parallel_config.world_size
    metadata = vllm(f"{_PACKAGE}.offloading.common").OffloadingWorkerMetadata
    return vllm("v1.outputs").KVConnectorOutput(
        finished_recving={
            job.req_id for job in loads.values() if not getattr(job, "sync", False)
        },
        kv_connector_worker_meta=metadata(dict.fromkeys(loads | stores, workers)),
    )


def simple_offload(num_blocks: int, lazy: bool = False) -> dict[str, Any]:
    """Return Simulator's arguments for simple CPU offload with so many blocks.

    If `lazy`, it stores a block only when the GPU's pool is about to evict it.
    """
    settings = {"cpu_bytes_to_use": num_blocks * PAGE_BYTES, "lazy_offload": lazy}
    return _arguments(
        "simple_cpu_offload_connector", "SimpleCPUOffloadConnector", settings
    )


def simple_offload_report(jobs: Any, earlier: Any) -> Any:
    """Return what the worker says when a step's loads and an `earlier` step's stores
    are done, or None if `jobs` is not simple CPU offload's metadata."""
    module = vllm("v1.simple_kv_offload.metadata")
    if not isinstance(jobs, module.SimpleCPUOffloadMetadata):
        return None
    stored = {earlier.store_event: 1} if earlier and earlier.store_gpu_blocks else {}
    return vllm("v1.outputs").KVConnectorOutput(
        finished_recving=set(jobs.load_event_to_reqs.get(jobs.load_event, ())),
        kv_connector_worker_meta=module.SimpleCPUOffloadWorkerMetadata(stored),
    )
