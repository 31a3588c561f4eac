"""Layers as a worker reports them, and the KV-cache groups of a `Layout`."""

from typing import Any, get_args

from kvpatch.sim.capabilities import has_field, interface, managers, traits
from kvpatch.sim.layout import Group, Kind, Layout

PAGE_BYTES = 1 << 26
"""Every page of a `Layout` is padded to this, as the planner wants one size."""

# The spec class where that is also the policy, the manager, and its parameter.
_KINDS = {
    "full": ("FullAttention", "FullAttention", None),
    "mla": ("MLAAttention", "FullAttention", None),
    "hidden": ("HiddenStateCache", "FullAttention", None),
    "rswa": ("RSWA", "RSWA", "rswa_window"),
    "swa": ("SlidingWindow", "SlidingWindow", "sliding_window"),
    "swa_mla": ("SlidingWindowMLA", "SlidingWindow", "sliding_window"),
    "chunked": ("ChunkedLocalAttention",) * 2 + ("attention_chunk_size",),
    "mamba": ("Mamba", "Mamba", None),
    "dflash": (None, "DFlashSlidingWindow", "sliding_window"),
    "ring": (None, "CircularBuffer", None),
}


def kinds() -> list[str]:
    """Return the kinds of layer that this release can describe."""
    return [kind for kind, row in _KINDS.items() if row[0] or traits.layer_configs]


def kind_of(name: str) -> tuple[str, str]:
    """Return the kind of a group with this manager or spec, and its window's name."""
    for kind in get_args(Kind):
        spec, manager, window = _KINDS[kind]
        if name in (f"{spec}Spec", f"{manager}Manager"):
            return kind, window or ""
    return name, ""


def spec_class(kind: str) -> Any:
    name = _KINDS[kind][0]
    if traits.layer_configs and kind not in ("hidden", "mamba"):
        name = "MLAAttention" if "mla" in kind else "Attention"
    return getattr(interface(), f"{name}Spec")


def compression_field() -> str:
    """Return the name of the MLA field that says how many tokens share a state."""
    name = "tokens_per_state"
    return name if has_field(spec_class("mla"), name) else "compress_ratio"


def layer(
    kind: str,
    window: int = 128,
    draft: bool = False,
    policy: dict[str, Any] | None = None,
    **fields: Any,
) -> Any:
    """Return a layer. `fields` are its spec's, and `policy` its manager's."""
    _, name, parameter = _KINDS[kind]
    policy = (policy or {}) | ({parameter: window} if parameter else {})
    if not traits.layer_configs:
        policy |= {"mamba_cache_mode": "align"} if kind == "mamba" else {}
        return spec_class(kind)(**fields | policy)
    policy |= {"enable_prefix_caching": True} if kind == "mamba" else {}
    manager = getattr(managers(), f"{name}Manager").config(**policy)
    spec = spec_class(kind)(**fields)
    return interface().KVCacheLayerConfig(manager, spec, is_draft=draft)


def spec_of(layer: Any) -> Any:
    return getattr(layer, "spec", layer)


def specs_in(*groups: Any) -> dict[str, Any]:
    """Return the spec that a worker uses for each layer of the planned groups."""
    specs: dict[str, Any] = {}
    for group in groups:
        holder = getattr(group, "kv_cache_spec", group)
        own = getattr(holder, "kv_cache_specs", {})
        specs |= {name: own.get(name, holder) for name in group.layer_names}
    return specs


def _layer_of(group: Group, layout: Layout) -> Any:
    import torch

    fields: dict[str, Any] = {"block_size": group.page, "page_size_padded": PAGE_BYTES}
    policy = {}
    if group.kind == "mamba":
        fields |= {"shapes": ((1,),), "dtypes": (torch.uint8,)}
        policy["num_speculative_blocks"] = layout.spec_tokens
        if layout.mamba_checkpoints:
            policy["num_prefill_checkpoint_blocks"] = 1
            policy["prefill_checkpoint_alignment"] = layout.checkpoint_alignment
        if layout.prefill_chunk_alignment > 1:
            policy["prefill_chunk_alignment"] = layout.prefill_chunk_alignment
    else:
        head_size = group.head_size + (group.draft and not traits.layer_configs)
        fields |= {"num_kv_heads": 1, "head_size": head_size, "dtype": torch.float32}
    if group.kind in ("swa", "dflash") and layout.dcp > 1:
        if not traits.dcp_beside_window:
            raise ValueError("This vLLM has no DCP beside a sliding window.")
        fields["dcp_sharded"] = False
    if group.kind == "swa":
        policy["extra_retained_tokens"] = max(layout.lookahead - 1, 0)
    if group.kind == "dflash":
        policy["num_speculative_tokens"] = layout.spec_tokens
        policy["num_lookahead_tokens"] = layout.spec_tokens
        policy["max_in_flight_steps"] = 1 + layout.async_scheduling
    return layer(group.kind, group.window, policy=policy, **fields)


def group_of(name: str, layer: Any, marked: bool = False) -> Any:
    """Return a group of one layer. Older releases may mark it as a drafter's."""
    if traits.layer_configs:
        return interface().KVCacheGroup.from_layers({name: layer})
    return interface().KVCacheGroupSpec([name], layer, is_eagle_group=marked)


def groups_of(layout: Layout) -> list[Any]:
    """Return a group of one layer for each of the layout's."""
    marks = layout.marks_draft_groups
    return [
        group_of(f"layer{index}", _layer_of(group, layout), group.draft and marks)
        for index, group in enumerate(layout.groups)
    ]
