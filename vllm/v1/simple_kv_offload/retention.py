# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The adaptive resume policy, applied to the CPU block pool."""

from collections.abc import Sequence

from vllm.utils.math_utils import round_up
from vllm.v1.core.retention.store import PoolStore
from vllm.v1.core.retention.tracker import Tracker
from vllm.v1.core.single_type_kv_cache_manager import (
    MambaManager,
    SingleTypeKVCacheManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request


class PoolRetention:
    """Orders the copies of the points that the GPU has cached."""

    def __init__(
        self, config: KVCacheConfig, managers: Sequence[SingleTypeKVCacheManager]
    ) -> None:
        self._store = PoolStore(config, managers, is_copy=True)
        self._share = config.prefix_cache_extra_share
        self.reset()

    def reset(self) -> None:
        self.tracker = Tracker(self._store, self._share)

    def on_stored(self, request: Request, hit: int) -> None:
        """The request, which was admitted with `hit` tokens, has no store left."""
        end = min(request.num_computed_tokens, request.num_tokens - 1)
        end = max(end, min(request.num_computed_tokens, request.num_prompt_tokens))
        plan = self.tracker.plan(request, hit)
        for point in plan.points:
            self._key_inside_blocks(request, point.position)
        self.tracker.admit(request, plan, self._store.pool.get_num_free_blocks())
        self.tracker.end(request, plan, end)

    def _key_inside_blocks(self, request: Request, position: int) -> None:
        """A block that was filled after a Mamba stop has lost its key there. The GPU
        finds it by its prefix index, which this pool lacks."""
        pool, hashes = self._store.pool, request.block_hashes

        def find(end: int, manager: SingleTypeKVCacheManager) -> list:
            if end > len(hashes) * pool.hash_block_size:
                return []
            block_hash = self._store.geometry.hash_at(hashes, end)
            return pool.get_cached_block(block_hash, [manager.kv_cache_group_id]) or []

        managers = self._store.managers
        if not any(find(position, m) for m in managers if isinstance(m, MambaManager)):
            return
        for manager in managers:
            if isinstance(manager, MambaManager) or find(position, manager):
                continue
            size, group_id = manager.block_size, manager.kv_cache_group_id
            for block in find(round_up(position, size), manager):
                pool.cache_partial_block(request, block, position, group_id, size)
