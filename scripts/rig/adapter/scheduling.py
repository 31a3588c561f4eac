"""Builds the real scheduler for a `Layout`, the way the engine core does."""

import contextlib
import copy
import functools
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm import config as configs
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from rig.layout import Group, Layout

_MODEL = {"architectures": ["OPTForCausalLM"], "model_type": "opt"}

EAGLE_DROP = not hasattr(specs, "KVCacheGroup")
"""True for 0.28.0's design. Hashes cover no lookahead, so with a drafter a hit
matches one unit or page more and drops it. That design also keeps windows in spec
classes, reads retention from the environment, and has no DFlash manager, exported
Mamba checkpoints, DCP beside a window, or recovery from a hybrid's failed load."""


def as_built(layout: Layout) -> Layout:
    """What this pin makes of the model that `layout` describes."""
    if not EAGLE_DROP:
        return layout
    if any(group.kind == "dflash" for group in layout.groups):
        groups = tuple(
            replace(group, kind="swa", draft=True) if group.kind == "dflash" else group
            for group in layout.groups
        )
        layout = replace(layout, groups=groups, lookahead=1)
    return replace(layout, mamba_checkpoints=False, shared_prefix_checkpoint=False)


def dropped_tokens(layout: Layout) -> int:
    """How far below its match a fine-grained hit ends."""
    return (layout.unit or 0) if EAGLE_DROP and as_built(layout).lookahead else 0


@functools.cache
def _base_config() -> Any:
    """A validated config, built once: that takes longer than most tests."""
    kv_cache_utils.init_none_hash(sha256)
    with (
        tempfile.TemporaryDirectory() as model,
        mock.patch.object(type(current_platform), "check_and_update_config"),
    ):
        Path(model, "config.json").write_text(json.dumps(_MODEL))
        return configs.VllmConfig(
            model_config=configs.ModelConfig(model, skip_tokenizer_init=True),
            cache_config=configs.CacheConfig(enable_prefix_caching=True),
        )


def _changed(config: Any, **fields: Any) -> Any:
    config = copy.copy(config)
    vars(config).update(fields)
    return config


def _vllm_config(layout: Layout, connector: type | None) -> Any:
    base = _base_config()
    config = _changed(
        base,
        model_config=_changed(base.model_config, max_model_len=layout.max_model_len),
        cache_config=_changed(
            base.cache_config,
            block_size=min(group.page for group in layout.groups),
            num_gpu_blocks=layout.num_blocks,
            prefix_match_unit=layout.unit,
            prefix_cache_retention_interval=layout.retention,
            enable_mamba_shared_prefix_checkpoint=layout.shared_prefix_checkpoint,
        ),
        scheduler_config=_changed(
            base.scheduler_config,
            max_num_batched_tokens=layout.max_batched_tokens,
            max_num_scheduled_tokens=None,
            max_num_seqs=layout.max_num_seqs,
            async_scheduling=layout.async_scheduling,
            policy="priority" if layout.priority else "fcfs",
            long_prefill_token_threshold=layout.chunk_limit,
            watermark=0.0,
        ),
        parallel_config=_changed(
            base.parallel_config, decode_context_parallel_size=layout.dcp
        ),
        num_hash_lookahead_tokens=layout.lookahead,
    )
    if layout.kv_events:
        config.kv_events_config = configs.KVEventsConfig(
            enable_kv_cache_events=True, publisher="null"
        )
    if connector:
        config.kv_transfer_config = configs.KVTransferConfig(
            kv_connector=connector.__name__,
            kv_connector_module_path=connector.__module__,
            kv_role="kv_both",
        )
    # No drafter loads on a CPU, so state what the scheduler derives from one.
    drafter = {
        "num_speculative_tokens": layout.spec_tokens,
        "num_lookahead_tokens": layout.spec_tokens,
        "num_prefill_lookahead_tokens": layout.lookahead,
    }
    if EAGLE_DROP:
        drafter["use_v2_model_runner"] = False
        config.cache_config.mamba_cache_mode = "align"
        config.speculative_config = _speculative_config(layout)
    config.__class__ = _with_properties(tuple(drafter.items()))
    return config


def _speculative_config(layout: Layout) -> Any:
    if not layout.spec_tokens and not layout.lookahead:
        return None
    return SimpleNamespace(
        use_eagle=lambda: layout.lookahead > 0,
        use_multi_module_mtp=lambda: layout.lookahead > 1,
        num_speculative_tokens=layout.spec_tokens,
        num_speculative_tokens_per_batch_size=None,
        max_num_new_slots_for_drafting=0,
    )


@functools.cache
def _with_properties(values: tuple[tuple[str, int], ...]) -> type:
    return type("VllmConfig", (configs.VllmConfig,), dict(values))


def _layer(group: Group, layout: Layout, config: Any) -> Any:
    if group.kind == "mamba":
        return managers.MambaManager.layer_config(
            specs.MambaSpec(
                block_size=group.page, shapes=((1,),), dtypes=(torch.uint8,)
            ),
            enable_prefix_caching=True,
            num_speculative_blocks=layout.spec_tokens,
            num_prefill_checkpoint_blocks=int(layout.mamba_checkpoints),
            prefill_checkpoint_alignment=1 if layout.mamba_checkpoints else None,
        )
    spec = (specs.MLAAttentionSpec if group.kind == "mla" else specs.AttentionSpec)(
        block_size=group.page,
        num_kv_heads=1,
        head_size=1,
        dtype=torch.float32,
        dcp_sharded=layout.dcp == 1 or not group.window,
    )
    if group.kind == "dflash":
        return managers.DFlashSlidingWindowManager.layer_config(
            spec,
            sliding_window=group.window,
            num_speculative_tokens=layout.spec_tokens,
            max_in_flight_steps=config.max_concurrent_batches,
            num_lookahead_tokens=layout.spec_tokens,
        )
    if group.kind == "swa":
        return managers.SlidingWindowManager.layer_config(
            spec,
            sliding_window=group.window,
            extra_retained_tokens=config.num_reprefillable_tokens,
        )
    return managers.FullAttentionManager.layer_config(spec)


def _spec(group: Group, layout: Layout) -> Any:
    """A layer as 0.28.0 describes it."""
    if group.kind == "mamba":
        return specs.MambaSpec(
            block_size=group.page,
            shapes=((1,),),
            dtypes=(torch.uint8,),
            mamba_cache_mode="align",
            num_speculative_blocks=layout.spec_tokens,
        )
    shape = {
        "block_size": group.page,
        "num_kv_heads": 1,
        "head_size": 1 + group.draft,
        "dtype": torch.float32,
    }
    if group.kind == "swa":
        if layout.dcp > 1:
            raise ValueError("This vLLM has no DCP beside a sliding window.")
        return specs.SlidingWindowSpec(
            **shape,
            sliding_window=group.window,
            extra_retained_tokens=max(layout.lookahead - 1, 0),
        )
    mla = group.kind == "mla"
    return (specs.MLAAttentionSpec if mla else specs.FullAttentionSpec)(**shape)


def _groups(layout: Layout, config: Any) -> list[Any]:
    if EAGLE_DROP:
        return [
            specs.KVCacheGroupSpec(
                [f"layer{i}"],
                _spec(group, layout),
                is_eagle_group=group.draft and layout.marks_draft_groups,
            )
            for i, group in enumerate(layout.groups)
        ]
    return [
        specs.KVCacheGroup.from_layers({f"layer{i}": _layer(group, layout, config)})
        for i, group in enumerate(layout.groups)
    ]


def min_blocks(layout: Layout) -> int:
    """The smallest pool that start-up accepts for `layout.max_model_len`."""
    layout = as_built(layout)
    config = _vllm_config(layout, None)
    if EAGLE_DROP:
        layers = [_spec(group, layout) for group in layout.groups]
        return 1 + sum(
            -(-spec.max_memory_usage_bytes(config) // spec.page_size_bytes)
            for spec in layers
        )
    return 1 + sum(
        group.manager_cls.max_allocated_blocks_per_request(
            group.manager_config, group.block_size, group.dcp_sharded, config
        )
        for group in _groups(layout, config)
    )


def make_scheduler(layout: Layout, connector: type | None = None) -> Any:
    """Raises ValueError where the engine would refuse to start."""
    layout = as_built(layout)
    config = _vllm_config(layout, connector)
    cache = specs.KVCacheConfig(layout.num_blocks, [], _groups(layout, config))
    block, unit = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
    if not EAGLE_DROP:
        cache.prefix_cache_retention_interval = layout.retention
        cache.hash_block_size = unit
        cache.cache_hit_alignment_tokens = (
            kv_cache_utils.resolve_cache_hit_alignment_tokens(
                cache, config, block, unit
            )
        )
    elif resolve := getattr(kv_cache_utils, "resolve_partial_hash_hits", None):
        cache.partial_hash_hits = resolve(cache.kv_cache_groups, config)
    with _retention_variable(layout):
        return (AsyncScheduler if layout.async_scheduling else Scheduler)(
            vllm_config=config,
            kv_cache_config=cache,
            structured_output_manager=StructuredOutputManager(config),
            block_size=block,
            hash_block_size=unit,
        )


def _retention_variable(layout: Layout) -> Any:
    """0.28.0 refuses the variable where no group is sparse."""
    sparse = any(group.kind in ("swa", "mamba") for group in layout.groups)
    if not (EAGLE_DROP and sparse) or layout.retention is None:
        return contextlib.nullcontext()
    variable = {"VLLM_PREFIX_CACHE_RETENTION_INTERVAL": str(layout.retention)}
    return mock.patch.dict(os.environ, variable)


def block_hasher(scheduler: Any) -> Callable[[Any], list[bytes]]:
    lookahead = () if EAGLE_DROP else (scheduler.num_hash_lookahead_tokens,)
    return kv_cache_utils.get_request_block_hasher(
        scheduler.hash_block_size, sha256, *lookahead
    )


def make_request(
    request_id: str,
    prompt: Sequence[int],
    max_tokens: int,
    hasher: Callable[[Any], list[bytes]],
    stop_tokens: Sequence[int] = (),
) -> Any:
    params = SamplingParams(max_tokens=max_tokens, stop_token_ids=list(stop_tokens))
    return Request(request_id, list(prompt), params, None, block_hasher=hasher)


def admitted(output: Any) -> list[tuple[str, list[int], int, tuple[list[int], ...]]]:
    """(id, tokens, computed tokens, block tables) of new and resumed requests."""
    requests = [
        (
            new.req_id,
            new.prefill_token_ids or new.prompt_token_ids,
            new.num_computed_tokens,
            new.block_ids,
        )
        for new in output.scheduled_new_reqs
    ]
    if EAGLE_DROP:  # The V1 runner gets resumed requests among the cached ones.
        old = output.scheduled_cached_reqs
        requests += [
            (name, old.all_token_ids[name], computed, tables)
            for name, computed, tables in zip(
                old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True
            )
            if name in old.resumed_req_ids
        ]
    return requests


def step_result(sampled: dict[str, list[int]], connector_output: Any = None) -> Any:
    """A worker's answer to one step, from each scheduled request's new tokens."""
    index = {name: i for i, name in enumerate(sampled)} if EAGLE_DROP else None
    return ModelRunnerOutput(
        req_ids=list(sampled),
        sampled_token_ids=list(sampled.values()),
        kv_connector_output=connector_output,
        **({"req_id_to_index": index} if EAGLE_DROP else {}),
    )


def mamba_checkpoint(
    scheduler: Any, page: int, start: int, end: int
) -> tuple[int, int] | None:
    """(position, column) of the state that a backend exports inside a chunk."""
    from vllm.model_executor.layers.mamba.checkpoint import (  # Not in 0.28.0.
        compute_mamba_prefill_checkpoints,
    )

    (offset,), (column,) = compute_mamba_prefill_checkpoints(
        [end],
        [end - start],
        scheduler.hash_block_size,
        page,
        1,
        scheduler.kv_cache_config.cache_hit_alignment_tokens,
        scheduler.num_hash_lookahead_tokens,
    )
    return (start + offset, column) if offset else None
