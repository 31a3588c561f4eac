# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The calls that the policy makes on a cache, and how a `BlockPool` answers them."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHashWithGroupId, KVCacheBlock
from vllm.v1.core.retention.geometry import Geometry, Key
from vllm.v1.core.single_type_kv_cache_manager import (
    MambaManager,
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig


class Store(Protocol):
    """A cache that evicts its least recently used blocks."""

    geometry: Geometry
    num_blocks: int

    def find(self, key: Key) -> Key | None:
        """The key under which that block is ordered, or None if it is not cached. A
        block that hits can end inside may have several."""

    def renew(self, keys: Sequence[Key]) -> None:
        """Make these blocks the most recently used."""

    def release(self, keys: Sequence[Key]) -> None:
        """Have these blocks evicted before the least recently used."""


class PoolStore:
    """The `BlockPool` of the windows and states. If it `is_copy`, no request runs
    in it."""

    def __init__(
        self,
        config: KVCacheConfig,
        managers: Sequence[SingleTypeKVCacheManager],
        is_copy: bool = False,
    ) -> None:
        groups = config.kv_cache_groups
        cached = [m for m, group in zip(managers, groups) if group.prefix_cacheable]
        mambas = [m for m in cached if isinstance(m, MambaManager)]
        first = [*mambas, *(m for m in cached if isinstance(m, SlidingWindowManager))][
            0
        ]
        self.pool: BlockPool = first.block_pool
        self.num_blocks = self.pool.num_gpu_blocks
        # Full attention may have a pool of its own.
        self.managers = [m for m in cached if m.block_pool is self.pool]
        self.geometry = Geometry(
            [
                (m.kv_cache_group_id, m.manager_config, m.block_size)
                for m in self.managers
            ],
            unit=first.cache_hit_alignment_tokens,
            page=first.scheduler_block_size,
            hash_size=self.pool.hash_block_size,
            lookahead=self.pool.num_hash_lookahead_tokens,
            interval=config.prefix_cache_retention_interval,
            exports_states=any(m.has_prefill_checkpoint_blocks for m in mambas),
            rolls_states=not is_copy and any(m.page_tokens for m in mambas),
        )

    def find(self, key: Key) -> Key | None:
        block = self._get(key)
        if block is None:
            return None
        group = self.geometry.group_of(key)
        is_whole = (block.block_hash_num_tokens or 0) % group.block_size == 0
        # A whole block of full attention serves every longer prefix, not one point.
        return key if is_whole and not group.is_sparse else block.block_hash

    def renew(self, keys: Sequence[Key]) -> None:
        # Like groups are held and freed together, so the first speaks for them all.
        idle = [
            key
            for key in keys
            if (block := self._get(key)) and (block.is_spare or not block.ref_cnt)
        ]
        self.pool.renew_blocks(self._blocks(idle))

    def release(self, keys: Sequence[Key]) -> None:
        self.pool.release_blocks(self._blocks(keys))

    def _get(self, key: Key) -> KVCacheBlock | None:
        blocks = self.pool.cached_block_hash_to_block
        return blocks.get_one_block(BlockHashWithGroupId(key))

    def _blocks(self, keys: Iterable[Key]) -> list[KVCacheBlock]:
        """Leaves out a block that has since got a longer key, for another point."""
        return [
            block
            for key in self.geometry.of_every_group(keys)
            if (block := self._get(key)) and block.block_hash == key
        ]
