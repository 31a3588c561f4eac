# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The adaptive resume policy, applied to the CPU tier.

The tier outlives the GPU's memory of a conversation, so it has a tracker of its own.
"""

import math
from collections.abc import Sequence

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import (
    RequestOffloadState,
    SchedulerOffloadConfig,
)
from vllm.v1.core.retention.geometry import Geometry, Key
from vllm.v1.core.retention.points import STOCK_KINDS
from vllm.v1.core.retention.tracker import Plan, Tracker
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_offload.base import OffloadKey
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager


class ChunkStore:
    """The tier as a `Store`, whose blocks are its chunks."""

    def __init__(
        self, config: SchedulerOffloadConfig, manager: CPUOffloadingManager
    ) -> None:
        groups = config.kv_group_configs
        page = math.lcm(*(group.tokens_per_chunk for group in groups))
        # A window whose blocks don't divide the alignment is stored whole.
        stores_whole_windows = any(
            issubclass(group.manager_cls, SlidingWindowManager)
            and (config.alignment_tokens or 1) % group.tokens_per_block
            for group in groups
        )
        self._manager = manager
        self.num_blocks = manager.num_chunks
        self.geometry = Geometry(
            ((g.group_idx, g.manager_config, g.tokens_per_chunk) for g in groups),
            unit=config.tokens_per_hash if config.supports_partial_tail else page,
            page=page,
            hash_size=config.tokens_per_hash,
            lookahead=config.num_hash_lookahead_tokens,
            interval=None if stores_whole_windows else config.retention_interval,
        )

    def find(self, key: Key) -> Key | None:
        return key if self._manager.has_chunk(OffloadKey(key)) else None

    def renew(self, keys: Sequence[Key]) -> None:
        self._manager.promote(map(OffloadKey, self.geometry.of_every_group(keys)))

    def release(self, keys: Sequence[Key]) -> None:
        self._manager.demote(map(OffloadKey, self.geometry.of_every_group(keys)))


class TierRetention:
    """Takes the connector's requests through a `Tracker`."""

    def __init__(
        self,
        config: SchedulerOffloadConfig,
        manager: CPUOffloadingManager,
        share: float,
    ) -> None:
        self._store = ChunkStore(config, manager)
        self._share = share
        self.reset()

    def reset(self) -> None:
        self.tracker = Tracker(self._store, self._share)
        self._plans: dict[str, Plan] = {}
        self._num_running_chunks = 0

    def on_admit(self, status: RequestOffloadState) -> Sequence[int]:
        """Returns the positions to store beyond the retention interval's."""
        request, cap = status.req, status.max_offload_tokens
        is_capped = cap is not None and cap < request.num_prompt_tokens
        if request.resumable or is_capped:
            return ()
        plan = self._plans.get(request.request_id)
        if plan is None:
            plan = self.tracker.plan(request, request.num_computed_tokens)
            room = self._store.num_blocks - self._num_running_chunks
            self.tracker.admit(request, plan, room, status.num_locally_computed_tokens)
            self._plans[request.request_id] = plan
            self._num_running_chunks += self._num_chunks(plan)
        return [p.position for p in plan.wanted() if p.kind not in STOCK_KINDS]

    def _num_chunks(self, plan: Plan) -> int:
        return int(self._store.geometry.count_page_blocks(plan.prompt.length))

    def on_stored(self, status: RequestOffloadState, num_new_tokens: int) -> None:
        """The stores of this step's tokens have been started."""
        request, start = status.req, status.req.num_computed_tokens
        ends_prompt = start < request.num_prompt_tokens <= start + num_new_tokens
        if ends_prompt and (plan := self._plans.get(request.request_id)):
            self.tracker.keep_prompt(request, plan)

    def on_finished(self, status: RequestOffloadState) -> None:
        """The manager has just renewed the request's chunks, released ones too."""
        if plan := self._plans.pop(status.req.request_id, None):
            self._num_running_chunks -= self._num_chunks(plan)
            end = status.num_offloadable_tokens(status.req.num_computed_tokens)
            self.tracker.end(status.req, plan, end)
            self._store.release(self.tracker.released_keys(plan))
