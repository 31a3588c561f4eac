"""Which faults a deployment can reach, from what its model and flags turn on."""

from collections.abc import Collection
from typing import Any

from kvpatch.advise import description
from kvpatch.sim import Layout

CACHING = "prefix caching"
PARTIAL = "hits inside a block"
MAMBA = "Mamba layers"
WINDOW = "a sliding window"
CHUNKED = "chunked-local attention"
MLA = "MLA layers"
TWO_FULL = "two full-attention groups"
DRAFTER = "speculative decoding"
DRAFT_KV = "an EAGLE, MTP or DFlash drafter"
CONNECTOR = "a KV connector"
DCP = "decode context parallelism"
PRIORITY = "priority scheduling"
OVERLAP = "async scheduling"
EVENTS = "KV events"

# What a probe's fault needs at the least. A probe that isn't here is never set aside,
# and a condition is here only if the fault's code can't run without it.
NEEDS: dict[str, tuple[str, ...]] = {
    "per-group-dcp": (CONNECTOR, DCP),
    "connector-lagging-full": (CONNECTOR,),
    "connector-lagging-window": (CONNECTOR, WINDOW),
    "sync-load-overdraws-pool": (CONNECTOR, MAMBA),
    "dflash-unloaded-pages": (CONNECTOR, DRAFT_KV),
    "mooncake-fine-window": (CONNECTOR, WINDOW),
    "offload-stores-reallocated": (CONNECTOR,),
    "load-reserves-no-window": (CONNECTOR,),
    "load-reserves-no-drafts": (CONNECTOR, DRAFTER),
    "same-step-copy": (CACHING, PARTIAL),
    "copy-assumes-block-major": (CACHING, PARTIAL),
    "mamba-wrong-state": (CACHING, MAMBA),
    "mamba-lost-hit": (CACHING, MAMBA),
    "mamba-stale-key-async": (CACHING, MAMBA, OVERLAP),
    "mamba-stale-key-mtp": (CACHING, MAMBA, DRAFT_KV),
    "eagle-window-unverified": (CACHING, WINDOW, DRAFT_KV),
    "window-hit-too-short": (CACHING, WINDOW, DRAFT_KV),
    "resend-misses-state": (CACHING, MAMBA),
    "eagle-resend-misses-state": (CACHING, MAMBA, DRAFT_KV),
    "untruncated-full-group": (CACHING, TWO_FULL),
    "order-dependent-hit": (CACHING, TWO_FULL),
    "partial-hit-events": (CACHING, PARTIAL, EVENTS),
    "partial-hit-stall": (CACHING, PARTIAL),
    "lookahead-stall": (DRAFT_KV,),
    "chunked-local-assert": (CHUNKED,),
    "chunk-not-multiple-of-block": (CHUNKED,),
    "chunked-local-with-dcp": (CHUNKED, DCP),
    "priority-blocks-parked-load": (CONNECTOR, PRIORITY),
    "small-budget-stalls-prefill": (CACHING, MAMBA),
    "smallest-pool-lacks-async-state": (CACHING, MAMBA, OVERLAP),
    "smallest-pool-lacks-partial-state": (CACHING, MAMBA, OVERLAP),
    "merge-drops-quant-mode": (MLA,),
    "merge-drops-mla-fields": (MLA,),
    "promote-two-windows": (DRAFTER,),
    "promote-empty-page": (MLA,),
    "packed-layers-lost": (DRAFTER,),
    "deepseek-drafter-lost": (MLA, DRAFTER),
    "invalid-page-accepted": (MLA,),
    "preempted-step-cached": (CACHING, PRIORITY),
    "deferred-free-preempts-all": (CONNECTOR, OVERLAP),
    "mamba-states-pile-up": (MAMBA, OVERLAP),
    "clipped-draft-padding": (MAMBA, DRAFTER),
    "streaming-stale-key": (CACHING,),
}


def missing(probe: str, lacking: Collection[str]) -> str | None:
    """Return something that the probe's fault needs and the deployment lacks."""
    return next((need for need in NEEDS.get(probe, ()) if need in lacking), None)


def lacks(
    layout: Layout, args: Any, uses_mla: bool, has_draft_model: bool
) -> list[str]:
    """`args` are `vllm serve`'s. What can't be ruled out counts as there."""
    kinds = [group.kind for group in layout.groups]
    unknown = any(kind not in description.KINDS for kind in kinds)
    sizes = {layout.span(group) for group in layout.groups}
    has = {
        CACHING: layout.prefix_caching,
        PARTIAL: layout.unit or layout.has_mamba or len(sizes) > 1 or unknown,
        MAMBA: layout.has_mamba or unknown,
        WINDOW: "swa" in kinds or "dflash" in kinds or unknown,
        CHUNKED: "chunked" in kinds or unknown,
        MLA: uses_mla or "mla" in kinds or unknown,
        TWO_FULL: kinds.count("full") + kinds.count("mla") > 1 or unknown,
        DRAFTER: layout.spec_tokens or layout.lookahead,
        DRAFT_KV: layout.lookahead or "dflash" in kinds or has_draft_model,
        CONNECTOR: args.kv_transfer_config or args.kv_offloading_size,
        DCP: layout.dcp > 1,
        PRIORITY: layout.priority,
        OVERLAP: layout.async_scheduling or args.pipeline_parallel_size > 1,
        EVENTS: args.kv_events_config,
    }
    return [need for need, present in has.items() if not present]
