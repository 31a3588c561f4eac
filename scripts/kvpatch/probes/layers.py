"""Describe layers and plan their groups on any release.

Up to 0.34 a spec's class says how its layer is cached. From 0.35 a manager's
`layer_config` wraps a plain spec. What vLLM offers decides, never its version.
"""

import dataclasses
import importlib
import importlib.util
from typing import Any

from kvpatch.probes.config import make_config


def interface() -> Any:
    return importlib.import_module("vllm.v1.kv_cache_interface")


def planner() -> Any:
    name = "vllm.v1.core.kv_cache_planning"
    if importlib.util.find_spec(name) is None:
        name = "vllm.v1.core.kv_cache_utils"
    return importlib.import_module(name)


def _managers() -> Any:
    return importlib.import_module("vllm.v1.core.single_type_kv_cache_manager")


def _manager(name: str) -> Any:
    """Return that manager's class if layers are described through it, else None."""
    manager = getattr(_managers(), f"{name}Manager")
    return manager if hasattr(manager, "layer_config") else None


def has_field(dataclass: Any, name: str) -> bool:
    return name in {field.name for field in dataclasses.fields(dataclass)}


def _attention(
    manager_name: str,
    spec_name: str,
    policy: dict[str, int],
    page: int,
    fields: dict[str, Any],
) -> Any:
    import torch

    manager = _manager(manager_name)
    if manager:
        spec_name = "MLAAttentionSpec" if "MLA" in spec_name else "AttentionSpec"
    spec = getattr(interface(), spec_name)
    fields = {"num_kv_heads": 1, "head_size": 64, "dtype": "bfloat16", **fields}
    fields["dtype"] = getattr(torch, fields["dtype"])
    if "tokens_per_state" in fields and not has_field(spec, "tokens_per_state"):
        fields["compress_ratio"] = fields.pop("tokens_per_state")
    if manager:
        return manager.layer_config(spec(block_size=page, **fields), **policy)
    return spec(block_size=page, **fields, **policy)


def full(page: int, *, mla: bool = False, **fields: Any) -> Any:
    spec = "MLAAttentionSpec" if mla else "FullAttentionSpec"
    return _attention("FullAttention", spec, {}, page, fields)


def sliding(
    page: int, window: int, *, mla: bool = False, extra: int = 0, **fields: Any
) -> Any:
    """`extra` is how many tokens multi-module MTP keeps below the window."""
    spec = "SlidingWindowMLASpec" if mla else "SlidingWindowSpec"
    policy = {"sliding_window": window}
    if extra:
        policy["extra_retained_tokens"] = extra
    return _attention("SlidingWindow", spec, policy, page, fields)


def chunked(page: int, chunk: int, **fields: Any) -> Any:
    name, policy = "ChunkedLocalAttention", {"attention_chunk_size": chunk}
    return _attention(name, f"{name}Spec", policy, page, fields)


def dflash(page: int, window: int) -> Any | None:
    """Return a DFlash drafter's layer, or None where it has no manager of its own."""
    if not hasattr(_managers(), "DFlashSlidingWindowManager"):
        return None
    policy = {
        "sliding_window": window,
        "num_speculative_tokens": 3,
        "num_lookahead_tokens": 3,
        "max_in_flight_steps": 1,
    }
    return _attention("DFlashSlidingWindow", "SlidingWindowSpec", policy, page, {})


def mamba(page: int) -> Any:
    import torch

    fields = {"block_size": page, "shapes": ((8,),), "dtypes": (torch.uint8,)}
    if manager := _manager("Mamba"):
        spec = interface().MambaSpec(**fields)
        return manager.layer_config(spec, enable_prefix_caching=True)
    return interface().MambaSpec(**fields, mamba_cache_mode="align")


def fp8() -> dict[str, Any]:
    """Return the fields of a quantized layer."""
    return {"dtype": "uint8", "kv_quant_mode": interface().KVQuantMode.FP8_PER_TENSOR}


def spec_of(layer: Any) -> Any:
    return getattr(layer, "spec", layer)


def group_of(name: str, layer: Any) -> Any:
    if hasattr(layer, "spec"):
        return interface().KVCacheGroup.from_layers({name: layer})
    return interface().KVCacheGroupSpec([name], layer)


def specs_in(groups: list[Any]) -> dict[str, Any]:
    """Return the spec that the runner will use for each planned layer."""
    specs: dict[str, Any] = {}
    for group in groups:
        holder = getattr(group, "kv_cache_spec", group)
        own = getattr(holder, "kv_cache_specs", {})
        specs |= {name: own.get(name, holder) for name in group.layer_names}
    return specs


def plan(
    layers: dict[str, Any], *, hybrid: bool = True, layout: str = "LBNHC"
) -> list[Any]:
    """Return the groups that start-up would make of `layers`."""
    config = make_config()
    config.scheduler_config.disable_hybrid_kv_cache_manager = not hybrid
    config.cache_config.kv_cache_layout = layout
    return planner().get_kv_cache_groups(config, dict(layers))
