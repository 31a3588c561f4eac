# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The adaptive resume policy, applied to the CPU block pool."""

from collections.abc import Sequence

from vllm.utils.math_utils import cdiv, round_up
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.retention.adaptive import AdaptivePolicy, _Progress
from vllm.v1.core.retention.points import Point, Turn
from vllm.v1.core.retention_policy import create_retention_policy
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.shared_points import keep_shared
from vllm.v1.request import Request


class OffloadedPolicy(AdaptivePolicy):
    """Claims the copies of a request's points, and itself caches nothing."""

    @classmethod
    def create(
        cls, config: KVCacheConfig, managers: Sequence[SingleTypeKVCacheManager]
    ) -> "OffloadedPolicy | None":
        if isinstance(create_retention_policy(config, managers), AdaptivePolicy):
            return cls(config, managers)
        return None

    def on_stored(self, request: Request, hit: int) -> None:
        """The request, which was admitted with `hit` tokens, has no store left."""
        req_id, managers = request.request_id, (*self.sparse, *self.dense)
        # A request holds no CPU block, so the managers find each by its key.
        for manager in managers:
            num_blocks = cdiv(request.num_prompt_tokens, manager.block_size)
            manager.req_to_blocks[req_id] = [self.pool.null_block] * num_blocks
        self.on_admit(request, hit)
        self.on_cached(
            request, min(request.num_computed_tokens, request.num_prompt_tokens)
        )
        self._running.pop(req_id, None)
        for manager in managers:
            del manager.req_to_blocks[req_id]

    def _cache(
        self, request: Request, progress: _Progress, point: Point, owner: Turn | None
    ) -> None:
        if self._states(request, point.position):
            self._key_inside_blocks(request, point.position)
        blocks = self._attention(request, point.position, 0)
        keep_shared(self.claims, point, blocks, progress.turn, progress.predecessor)
        super()._cache(request, progress, point, owner)

    def _key_inside_blocks(self, request: Request, position: int) -> None:
        """A block that was filled after a Mamba stop has lost its key there. The GPU
        finds it by its prefix index, which this pool lacks."""
        pool, hashes = self.pool, request.block_hashes
        for manager in (*self.dense, *self.windows):
            group_id, size = manager.kv_cache_group_id, manager.block_size
            inside, end = (
                tokens // pool.hash_block_size - 1
                for tokens in (position, round_up(position, size))
            )
            if end >= len(hashes) or pool.get_cached_block(hashes[inside], [group_id]):
                continue
            for block in pool.get_cached_block(hashes[end], [group_id]) or ():
                key = make_block_hash_with_group_id(hashes[inside], group_id)
                pool._insert_block_hash(key, block, num_tokens=None)
