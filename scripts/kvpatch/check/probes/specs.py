"""Layers with real page sizes, for the probes that give them to the planner."""

from typing import Any

from kvpatch.sim import Layout
from kvpatch.sim.capabilities import interface, planner
from kvpatch.sim.config import make_config
from kvpatch.sim.layers import compression_field, layer


def attention(kind: str, page: int, window: int, **fields: Any) -> Any:
    import torch

    fields = {"num_kv_heads": 1, "head_size": 64, "dtype": "bfloat16", **fields}
    fields["dtype"] = getattr(torch, fields["dtype"])
    if "tokens_per_state" in fields:
        fields[compression_field()] = fields.pop("tokens_per_state")
    return layer(kind, window, block_size=page, **fields)


def full(page: int, *, mla: bool = False, **fields: Any) -> Any:
    return attention("mla" if mla else "full", page, 0, **fields)


def sliding(page: int, window: int, *, mla: bool = False, **fields: Any) -> Any:
    return attention("swa_mla" if mla else "swa", page, window, **fields)


def fp8() -> dict[str, Any]:
    """Return the fields of a quantized layer."""
    return {"dtype": "uint8", "kv_quant_mode": interface().KVQuantMode.FP8_PER_TENSOR}


def plan(
    layers: dict[str, Any], *, hybrid: bool = True, layout: str = "LBNHC"
) -> list[Any]:
    """Return the groups that start-up would make of `layers`."""
    config = make_config(Layout((), max_model_len=1 << 15))
    config.scheduler_config.disable_hybrid_kv_cache_manager = not hybrid
    config.cache_config.kv_cache_layout = layout
    return planner().get_kv_cache_groups(config, dict(layers))
