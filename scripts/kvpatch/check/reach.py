"""Which of the probes' needs a deployment meets. This runs in vLLM's interpreter.

What is in doubt counts as met.
"""

import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kvpatch.advise import description, trials
from kvpatch.advise.job import Job
from kvpatch.advise.model import DRAFTERS_WITH_NO_MODEL, layer_caches
from kvpatch.check.probes import needs
from kvpatch.side import Side
from kvpatch.sim import Layout
from kvpatch.sim.layers import spec_of


def survey(job: Job) -> Iterator[dict[str, Any]]:
    yield Side().call(_survey, job)


def _survey(job: Job) -> dict[str, Any]:
    deployment = trials.deploy(job, patched=True)
    layout, config, args = deployment.layout, deployment.config, deployment.args
    specs = map(spec_of, layer_caches(config).values())
    return {
        "layout": description.groups_text(layout.groups),
        "met": sorted(met_by(layout, specs, config, args)),
        "scheduler_cls": args.scheduler_cls,
    }


def met_by(layout: Layout, specs: Iterable[Any], config: Any, args: Any) -> set[str]:
    """`args` are `vllm serve`'s, and `config` was built from them with no connector."""
    model, drafter = config.model_config, config.speculative_config
    of_connectors = _of_connectors(args)
    # A checkpoint may bring its own KV scales, and DeepSeek's layers their own type.
    may_quantize = model.quantization or model.use_mla
    # vLLM turns that manager off beside a connector that doesn't support it.
    may_lose_manager = of_connectors and not args.kv_offloading_size
    has_own_stride = any(getattr(s, "block_stride_alignment", None) for s in specs)
    method = drafter.method if drafter else None
    meets = {
        needs.MLA: model.use_mla,
        needs.QUANTIZED: config.cache_config.cache_dtype != "auto" or may_quantize,
        needs.NO_HYBRID_MANAGER: (
            config.scheduler_config.disable_hybrid_kv_cache_manager or may_lose_manager
        ),
        needs.OWN_STRIDE: has_own_stride or model.use_mla,
        needs.IMAGES: model.is_multimodal_model,
        # Only /v1/realtime streams its input, and only to a speech model.
        needs.STREAMING: model.is_multimodal_model,
        needs.BATCH_INVARIANCE: _is_set("VLLM_BATCH_INVARIANT"),
        needs.DRAFT_KV: method not in (None, *DRAFTERS_WITH_NO_MODEL),
        needs.DEEP_MTP: drafter and drafter.use_multi_module_mtp(),
        needs.DFLASH: method in ("dflash", "dspark"),
        needs.STANDALONE_CPU: platform.machine() != "x86_64",
        needs.OVERLAP: args.pipeline_parallel_size > 1,
        needs.EVENTS: args.kv_events_config,
    }
    of_flags = {need for need, is_met in meets.items() if is_met}
    return needs.with_implied(needs.of_layout(layout) | of_flags | of_connectors)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") != "0"


def _of_connectors(args: Any) -> set[str]:
    if not args.kv_offloading_size:
        transfer = args.kv_transfer_config
        return _of_transfer_config(vars(transfer)) if transfer else set()
    if args.kv_offloading_backend != "native":
        return {needs.OTHER_CONNECTOR}
    is_simple = _is_set("VLLM_USE_SIMPLE_KV_OFFLOAD")
    return {needs.SIMPLE_OFFLOAD if is_simple else needs.OFFLOADING}


def _of_transfer_config(fields: Mapping[str, Any]) -> set[str]:
    extra = fields.get("kv_connector_extra_config") or {}
    meets = {
        needs.NIXL_HOST_BUFFER: fields.get("kv_buffer_device") == "cpu",
        needs.NIXL_READ_BACK: extra.get("bidirectional_kv_xfer"),
        needs.MULTI: extra.get("connectors"),
    }
    found = {need for need, is_met in meets.items() if is_met}
    if fields.get("kv_connector_module_path"):  # It may build on any of vLLM's.
        return found | needs.CONNECTORS
    if nested := extra.get("connectors"):
        return found.union(*map(_of_transfer_config, nested))
    return found | needs.of_connector(fields.get("kv_connector") or "")
