# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One log line from which a scheduler with the same KV cache can be rebuilt."""

import math
from collections import Counter

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

_KINDS: dict[type, str] = {
    managers.FullAttentionManager: "full",
    managers.SlidingWindowManager: "swa",
    managers.DFlashSlidingWindowManager: "dflash",
    managers.ChunkedLocalAttentionManager: "chunked",
    managers.MambaManager: "mamba",
}


def _describe_group(group: KVCacheGroup) -> str:
    kind = _KINDS.get(group.manager_cls) if group.prefix_cacheable else None
    text = f"{kind or group.manager_cls.__name__} block={group.block_size}"
    for name in ("sliding_window", "attention_chunk_size"):
        if window := getattr(group.manager_config.params, name, None):
            text += f" window={window}"
    return text


def describe_layout(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> str:
    """The groups, counted, and then the pool's and the scheduler's main settings."""
    groups = kv_cache_config.kv_cache_groups
    cache, scheduler = vllm_config.cache_config, vllm_config.scheduler_config
    mambas = [
        params
        for group in groups
        if isinstance(
            params := group.manager_config.params, managers.MambaManager.Params
        )
    ]
    exports = bool(mambas) and all(p.num_prefill_checkpoint_blocks for p in mambas)
    alignment = math.lcm(*(p.prefill_checkpoint_alignment or 0 for p in mambas))
    chunk_alignment = max((p.prefill_chunk_alignment for p in mambas), default=1)
    interval = kv_cache_config.prefix_cache_retention_interval
    settings = {
        "blocks": kv_cache_config.num_blocks,
        "block_bytes": max(
            sum(spec.page_size_bytes for spec in group.kv_cache_specs.values())
            for group in groups
        ),
        "unit": cache.prefix_match_unit,
        "retention": "dense" if interval is None else interval,
        "max_model_len": vllm_config.model_config.max_model_len,
        "max_batched_tokens": scheduler.max_num_batched_tokens,
        "spec_tokens": vllm_config.num_speculative_tokens,
        "lookahead": vllm_config.num_hash_lookahead_tokens,
        "dcp": vllm_config.parallel_config.decode_context_parallel_size,
        "async_scheduling": bool(scheduler.async_scheduling),
        "mamba_checkpoints": exports,
        "checkpoint_alignment": alignment if exports and alignment else None,
        "prefill_chunk_alignment": chunk_alignment if chunk_alignment > 1 else None,
    }
    counts = Counter(map(_describe_group, groups))
    words = (f"{k}={v}".lower() for k, v in settings.items() if v is not None)
    return "; ".join([*(f"{g} count={n}" for g, n in counts.items()), " ".join(words)])
