# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Mamba blocks of one prefix match unit.

A Mamba block is one state, whatever its size in tokens. The size only says where
the workers leave states behind, so with blocks of one unit a reply leaves one at
its last unit.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import (
    KVCacheBlock,
    is_mamba_prefix_caching_group,
    prefix_match_unit_obstacle,
)
from vllm.v1.core.single_type_kv_cache_manager import (
    MambaManager,
    SingleTypeKVCacheManager,
)
from vllm.v1.kv_cache_interface import KVCacheGroup
from vllm.v1.request import Request, RequestStatus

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
        return "ReplaySSM moves its states in a way of its own"
    if any(group.host_resident for group in groups):
        return "HiSparse sizes Mamba's blocks itself"
    if all(g.block_size <= unit or is_mamba_prefix_caching_group(g) for g in groups):
        return "hits would no longer land inside any block, as at a prompt's end"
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
    if transfer_config := vllm_config.kv_transfer_config:
        connector = KVConnectorFactory.get_connector_class(transfer_config)
        if not connector.supports_mamba_unit_blocks(transfer_config):
            return f"{connector.__name__}, as configured, needs that block"
    return None


class StateMoves:
    """Lets decoding requests move their states on in a full pool, unpreempted.

    At each unit a request takes a block in every Mamba group, and gives one back a
    step or two later. Without drafts it can keep its blocks instead. With drafts,
    admission leaves room for the average number of moves, and when more coincide
    the others wait their turn.
    """

    def __init__(self, managers: Sequence[SingleTypeKVCacheManager]) -> None:
        self._mambas = [m for m in managers if isinstance(m, MambaManager)]
        self._moving: dict[str, Request] = {}
        self._num_in_flight_tokens = 0
        self.waiting_request: Request | None = None
        """Whose allocation just failed, if it should wait instead of preempting."""

    def on_allocated(
        self, request: Request, new_blocks: Sequence[list[KVCacheBlock]]
    ) -> None:
        is_decoding = request.num_computed_tokens >= request.num_prompt_tokens
        if is_decoding and new_blocks[self._mambas[0].kv_cache_group_id]:
            self._moving[request.request_id] = request
            self._num_in_flight_tokens = request.num_in_flight_tokens

    def move_in_place(self, request: Request, num_tokens: int, deficit: int) -> bool:
        """Save `deficit` blocks, if a move that leaves no state behind does that."""
        if deficit > len(self._mambas) or not all(
            mamba.can_move_state_in_place(request.request_id, num_tokens)
            for mamba in self._mambas
        ):
            return False
        for mamba in self._mambas:
            mamba.moves_state_in_place = True
        return True

    def on_shortage(self, request: Request, deficit: int) -> None:
        num_returning = self._get_num_returning_blocks()
        room = num_returning + self._mambas[0].block_pool.get_num_free_blocks()
        # With much less than the usual room, most requests would be waiting.
        has_room = room >= 0.75 * self._get_usual_room()
        # A moving request never waits, so every move ends.
        is_moving = request.request_id in self._moving
        waits = has_room and deficit <= num_returning and not is_moving
        self.waiting_request = request if waits else None

    def get_num_blocks_to_keep_free(self) -> int:
        return max(self._get_usual_room() - self._get_num_returning_blocks(), 0)

    def _get_usual_room(self) -> int:
        mamba = self._mambas[0]
        if not mamba.num_speculative_blocks:
            return 0
        # A move starts when drafts may cross the unit, and ends when accepted
        # tokens have: about a step and a half of tokens, and those in flight.
        step_tokens = 1 + mamba.num_speculative_blocks
        move_tokens = 1.5 * step_tokens + self._num_in_flight_tokens
        num_moves = math.ceil(len(mamba.req_to_blocks) * move_tokens / mamba.block_size)
        return num_moves * len(self._mambas)

    def _get_num_returning_blocks(self) -> int:
        self._moving = {
            request_id: request
            for request_id, request in self._moving.items()
            if request.status == RequestStatus.RUNNING
            and self._mambas[0].holds_previous_state(request_id)
        }
        return len(self._moving) * len(self._mambas)
