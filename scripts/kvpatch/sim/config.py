"""A VllmConfig for a `Layout`, which needs no model and no device."""

import copy
import functools
from types import SimpleNamespace
from typing import Any
from unittest import mock

from kvpatch.sim.capabilities import traits, vllm
from kvpatch.sim.layout import Layout

_SUBCLASSES = {"diffusion": "Diffusion", "prefix_lm": "PrefixLM"}


class _NoModel:
    """Stands in for ModelConfig: a plain decoder, with every special trait off."""

    runner_type = "generate"
    skip_tokenizer_init = True

    def get_total_num_kv_heads(self) -> int:
        return 1

    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


@functools.cache
def _defaults() -> Any:
    configs = vllm("config")
    # Its checks are of the model, the device and the kernels, and there are none.
    with mock.patch.object(configs.VllmConfig, "__post_init__", lambda self: None):
        config = configs.VllmConfig(device_config=configs.DeviceConfig("cpu"))
    config.model_config = _NoModel()
    return config


def changed(config: Any, **fields: Any) -> Any:
    """Return a copy of a config, or of a part of one, without validating it."""
    config = copy.copy(config)
    vars(config).update(fields)
    return config


def make_config(layout: Layout, base: Any = None) -> Any:
    """Return a fresh config: `base`, a real model's, with the layout's settings."""
    base = base or _defaults()
    model = {
        "is_diffusion": layout.scheduler == "diffusion",
        "is_mm_prefix_lm": layout.bidirectional_images,
        "supports_multimodal_inputs": layout.encoder_budget > 0,
    }
    config = changed(
        base,
        model_config=changed(
            base.model_config,
            max_model_len=layout.max_model_len,
            original_max_model_len=layout.max_model_len,
            **model,
        ),
        cache_config=changed(
            base.cache_config,
            enable_prefix_caching=layout.prefix_caching,
            mamba_cache_mode="align",
            kv_cache_layout=vars(base.cache_config).get("kv_cache_layout") or "LBNHC",
            prefix_match_unit=layout.unit,
            requested_mamba_block_size=layout.mamba_block_size,
            prefix_cache_retention_interval=layout.retention,
            prefix_cache_resume_policy=layout.resume_policy,
            enable_mamba_shared_prefix_checkpoint=layout.shared_prefix_checkpoint,
        ),
        scheduler_config=changed(
            base.scheduler_config,
            scheduler_cls=_scheduler_subclass(layout),
            max_num_batched_tokens=layout.max_batched_tokens,
            max_num_scheduled_tokens=None,
            max_num_seqs=layout.max_num_seqs,
            async_scheduling=layout.async_scheduling,
            policy="priority" if layout.priority else "fcfs",
            enable_chunked_prefill=layout.chunked_prefill,
            long_prefill_token_threshold=layout.chunk_limit,
            disable_chunked_mm_input=layout.bidirectional_images,
            watermark=0.0,
        ),
        parallel_config=changed(
            base.parallel_config, decode_context_parallel_size=layout.dcp
        ),
        speculative_config=_drafter(layout),
    )
    if layout.kv_events:
        config.kv_events_config = vllm("config").KVEventsConfig(
            enable_kv_cache_events=True, publisher="null"
        )
    # No drafter loads here, so state what vLLM would derive from one.
    derived = dict(
        num_speculative_tokens=layout.spec_tokens,
        num_lookahead_tokens=0 if model["is_diffusion"] else layout.spec_tokens,
        num_prefill_lookahead_tokens=layout.lookahead,
        num_hash_lookahead_tokens=0 if layout.eagle_drop else layout.lookahead,
        use_v2_model_runner=False,
    )
    config.__class__ = _config_class(**derived)
    return changed(config, **derived)


def _scheduler_subclass(layout: Layout) -> type | None:
    """Return None where vLLM would choose Scheduler or AsyncScheduler itself."""
    if layout.scheduler == "plain":
        return None
    module = vllm(f"v1.core.sched.{layout.scheduler}_scheduler")
    name = _SUBCLASSES[layout.scheduler] + "Async" * layout.async_scheduling
    return getattr(module, f"{name}Scheduler", None)


@functools.cache
def _config_class(**derived: int) -> type:
    return type("VllmConfig", (vllm("config").VllmConfig,), derived)


def _drafter(layout: Layout) -> Any:
    """Return what a release with the EAGLE drop reads from SpeculativeConfig."""
    drafts = layout.spec_tokens and layout.scheduler != "diffusion"
    if not traits.eagle_drop or not (drafts or layout.lookahead):
        return None
    eagle = layout.lookahead > 0
    return SimpleNamespace(
        method="eagle" if eagle else "ngram",
        use_eagle=lambda: eagle,
        uses_target_hidden_states=eagle,
        use_eagle_block_drop=lambda: eagle,
        needs_eagle_block_drop=lambda: eagle,
        disable_eagle_block_drop=False,
        use_multi_module_mtp=lambda: layout.lookahead > 1,
        num_speculative_tokens=layout.spec_tokens,
        num_speculative_tokens_per_batch_size=None,
        max_num_new_slots_for_drafting=0,
    )
