# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Decides whether Mamba's block is lowered to the prefix match unit.

A Mamba block is one state, whatever its size in tokens. The size only says where
the workers leave states behind, so with blocks of one unit a reply leaves one at
its last unit.
"""

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import (
    is_mamba_prefix_caching_group,
    prefix_match_unit_obstacle,
)
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheGroup

logger = init_logger(__name__)


def lower_mamba_blocks(
    vllm_config: VllmConfig, groups: list[KVCacheGroup]
) -> list[KVCacheGroup] | None:
    """`groups` with Mamba blocks of one unit, or None if they stay as they are."""
    unit = vllm_config.cache_config.prefix_match_unit
    mambas = list(filter(is_mamba_prefix_caching_group, groups))
    if unit is None or not 0 < len(mambas) < len(groups):
        return None
    block_size = max(group.block_size for group in mambas)
    # A unit that does not work is refused later, with advice from these sizes.
    if block_size == unit or prefix_match_unit_obstacle(groups, unit, vllm_config):
        return None
    if obstacle := _find_obstacle(vllm_config, groups, unit):
        logger.info(
            "Mamba keeps its block of %d tokens, so a reply is reused to its last "
            "block and not to its last unit of %d: %s.",
            block_size,
            unit,
            obstacle,
        )
        return None
    logger.info(
        "Mamba's block is the prefix match unit (%d tokens), so a reply is reused "
        "to its last unit. --mamba-block-size %d turns this off.",
        unit,
        block_size,
    )
    return [_lower(group, unit) if group in mambas else group for group in groups]


def get_page_tokens(group: KVCacheGroup) -> int:
    """The group's block size as it was before `lower_mamba_blocks`."""
    params = group.manager_config.params
    if isinstance(params, MambaManager.Params) and params.page_tokens:
        return params.page_tokens
    return group.block_size


def _lower(group: KVCacheGroup, unit: int) -> KVCacheGroup:
    return replace(
        group,
        kv_cache_specs={
            name: replace(spec, block_size=unit)
            for name, spec in group.kv_cache_specs.items()
        },
        manager_config=group.manager_config.replace_params(
            page_tokens=group.block_size
        ),
        block_size=unit,
    )


def _find_obstacle(
    vllm_config: VllmConfig, groups: list[KVCacheGroup], unit: int
) -> str | None:
    cache_config = vllm_config.cache_config
    if cache_config.requested_mamba_block_size not in (None, unit):
        return "--mamba-block-size is set"
    if cache_config.prefix_cache_retention_interval is None:
        return "dense retention would keep a state at every unit of a reply"
    if cache_config.use_replayssm:
        return "ReplaySSM would write its state back at every unit"
    if any(group.host_resident for group in groups):
        return "HiSparse sizes Mamba's blocks itself"
    # The workers leave at most one state behind in a step.
    step_tokens = 1 + vllm_config.num_speculative_tokens
    if step_tokens > unit:
        return f"a step with its drafts has {step_tokens} tokens, more than the unit"
    for group in groups:
        params = group.manager_config.params
        if not isinstance(params, MambaManager.Params):
            continue
        for alignment in (
            params.prefill_checkpoint_alignment or 1,
            params.prefill_chunk_alignment,
        ):
            if unit % alignment:
                return f"the Mamba backend needs a unit that {alignment} divides"
    if vllm_config.kv_transfer_config is not None:
        return "the KV connector does not support it"
    return None
