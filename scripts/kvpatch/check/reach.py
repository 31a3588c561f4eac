"""Which faults a deployment can reach, from what its model and flags turn on."""

from collections.abc import Collection
from typing import Any

from kvpatch.advise import description
from kvpatch.check.probes import PROBES
from kvpatch.check.probes.needs import (
    CACHING,
    CHUNKED,
    CONNECTOR,
    DCP,
    DRAFT_KV,
    DRAFTER,
    EVENTS,
    MAMBA,
    MLA,
    OVERLAP,
    PARTIAL,
    PRIORITY,
    THRESHOLD,
    TWO_FULL,
    WINDOW,
)
from kvpatch.sim import Layout

NEEDS = {probe.name: probe.needs for probe in PROBES if probe.needs}
"""A probe that isn't here is never set aside."""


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
        THRESHOLD: layout.chunk_limit,
        OVERLAP: layout.async_scheduling or args.pipeline_parallel_size > 1,
        EVENTS: args.kv_events_config,
    }
    return [need for need, present in has.items() if not present]
