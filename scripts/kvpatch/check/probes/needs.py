"""What a fault or a feature may need of a deployment, as `check` words it."""

from collections.abc import Iterable

from kvpatch.sim import Layout

CACHING = "prefix caching"
NO_CACHING = "--no-enable-prefix-caching"
PARTIAL = "hits inside a block"
HYBRID = "Mamba or local-attention layers"
MAMBA = "Mamba layers"
WINDOW = "a sliding window"
CHUNKED = "chunked-local attention"
MLA = "MLA layers"
TWO_FULL = "two full-attention groups"
QUANTIZED = "a quantized KV cache"
NO_HYBRID_MANAGER = "--disable-hybrid-kv-cache-manager"
OWN_STRIDE = "layers with a block stride of their own"
IMAGES = "multimodal input"
STREAMING = "streaming input, as to a realtime speech model"
BATCH_INVARIANCE = "VLLM_BATCH_INVARIANT"
DENSE_RETENTION = "dense retention, or a retention interval"
DRAFTER = "speculative decoding"
DRAFT_KV = "an EAGLE, MTP or DFlash drafter"
DEEP_MTP = "multi-module MTP"
DFLASH = "a DFlash drafter"
CONNECTOR = "a KV connector"
MULTI = "MultiConnector"
OFFLOADING = "OffloadingConnector"
SIMPLE_OFFLOAD = "SimpleCPUOffloadConnector"
MOONCAKE_STORE = "MooncakeStoreConnector"
NIXL = "NixlConnector"
NIXL_HOST_BUFFER = "kv_buffer_device=cpu"
NIXL_READ_BACK = "bidirectional_kv_xfer"
OTHER_CONNECTOR = "a connector such as LMCache's"
STANDALONE_CPU = "the model runner for CPUs other than x86"
DCP = "decode context parallelism"
PRIORITY = "priority scheduling"
OVERLAP = "async scheduling"
EVENTS = "KV events"
THRESHOLD = "a long-prefill threshold"

CONNECTORS = {OFFLOADING, SIMPLE_OFFLOAD, MOONCAKE_STORE, NIXL, OTHER_CONNECTOR}
OF_KIND = {
    "full": set(),
    "mla": {MLA},
    "swa": {WINDOW},
    "swa_mla": {WINDOW, MLA},
    "dflash": {WINDOW, DFLASH},
    "chunked": {CHUNKED},
    "mamba": {MAMBA},
}
_OF_UNKNOWN_KIND = {MAMBA, WINDOW, CHUNKED, MLA, TWO_FULL, PARTIAL}
# A need -> one that it implies. No row's key is the value of a later row.
_IMPLIES = {
    MAMBA: HYBRID,
    WINDOW: HYBRID,
    CHUNKED: HYBRID,
    DEEP_MTP: DRAFT_KV,
    DFLASH: DRAFT_KV,
    DRAFT_KV: DRAFTER,
    **dict.fromkeys(CONNECTORS, CONNECTOR),
}


def with_implied(needs: Iterable[str]) -> set[str]:
    found = set(needs)
    for need, implied in _IMPLIES.items():
        if need in found:
            found.add(implied)
    return found


def of_layout(layout: Layout) -> set[str]:
    """Return the needs that a layout meets, or may meet for all that is known."""
    kinds = [group.kind for group in layout.groups]
    spans = {layout.span(group) for group in layout.groups}
    # The default unit is the blocks' greatest common divisor.
    has_finer_default_unit = layout.has_mamba and (len(spans) > 1 or layout.dcp > 1)
    meets = {
        CACHING: layout.prefix_caching,
        NO_CACHING: not layout.prefix_caching,
        PARTIAL: layout.unit or has_finer_default_unit,
        TWO_FULL: kinds.count("full") + kinds.count("mla") > 1,
        BATCH_INVARIANCE: layout.prefill_chunk_alignment > 1,
        DENSE_RETENTION: layout.retention != 0,
        IMAGES: layout.encoder_budget,
        DRAFTER: layout.spec_tokens,
        DRAFT_KV: layout.lookahead,
        DEEP_MTP: layout.lookahead > 1,
        DCP: layout.dcp > 1,
        PRIORITY: layout.priority,
        OVERLAP: layout.async_scheduling,
        EVENTS: layout.kv_events,
        THRESHOLD: layout.chunk_limit,
    }
    of_kinds = (OF_KIND.get(kind, _OF_UNKNOWN_KIND) for kind in kinds)
    return {need for need, is_met in meets.items() if is_met}.union(*of_kinds)


def of_connector(name: str) -> set[str]:
    """Return the needs that a connector of this class name meets."""
    family = NIXL if name.startswith("Nixl") else name
    return {CONNECTOR, family if family in CONNECTORS else OTHER_CONNECTOR}
