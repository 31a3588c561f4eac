# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which blocks a hit at a position needs. A block is named by its cache key."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_utils import BlockHash, make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import ManagerConfig

Key = bytes
"""A block hash and a group id. It stands for that block of every like group."""
_ID_BYTES = len(make_block_hash_with_group_id(BlockHash(b""), 0))


@dataclass(frozen=True)
class LikeGroups:
    """KV cache groups that hold the same tokens, so one key serves for all."""

    config: ManagerConfig
    block_size: int
    suffixes: tuple[bytes, ...]
    """What each group appends to a block hash."""

    @property
    def has_states(self) -> bool:
        return issubclass(self.config.manager_cls, MambaManager)

    @property
    def is_sparse(self) -> bool:
        """Whether it keeps blocks only at resume points."""
        return issubclass(self.config.manager_cls, (MambaManager, SlidingWindowManager))


class Geometry:
    """The shape of one cache. All sizes are in tokens.

    Args:
        groups: The id, manager config and block size of each cached group.
        unit: Hits end on multiples of this.
        page: Sparse retention keeps its points on multiples of this.
        hash_size: The tokens of one block hash.
        lookahead: The tokens past its end that a block hash covers.
        interval: The retention interval. 0 is sparse, and None is dense.
        exports_states: Whether Mamba's backend leaves the prompt's last state
            without ending a chunk there.
        rolls_states: Whether a reply keeps the state of its latest unit cached as
            it goes.

    """

    def __init__(
        self,
        groups: Iterable[tuple[int, ManagerConfig, int]],
        unit: int,
        page: int,
        hash_size: int,
        lookahead: int = 0,
        interval: int | None = 0,
        exports_states: bool = False,
        rolls_states: bool = False,
    ) -> None:
        self.unit = unit
        self.page = page
        self.hash_size = hash_size
        self.lookahead = lookahead
        self.interval = interval
        self.exports_states = exports_states
        self.rolls_states = rolls_states
        suffixes = defaultdict(list)
        for group_id, config, block_size in groups:
            suffix = make_block_hash_with_group_id(BlockHash(b""), group_id)
            suffixes[config, block_size].append(suffix)
        like = [LikeGroups(*shape, tuple(each)) for shape, each in suffixes.items()]
        self._by_suffix = {group.suffixes[0]: group for group in like}
        self.sparse = [group for group in like if group.is_sparse]
        self.dense = [group for group in like if not group.is_sparse]
        self.has_states = any(group.has_states for group in like)
        # The blocks that full attention takes for one page of tokens.
        self.page_blocks = sum(
            len(g.suffixes) * page / g.block_size for g in self.dense
        )

    def hash_at(self, hashes: Sequence[BlockHash], position: int) -> BlockHash:
        return hashes[position // self.hash_size - 1]

    def page_hashes(self, hashes: Sequence[BlockHash], end: int) -> Sequence[BlockHash]:
        """The hash of each whole page below `end`."""
        step = self.page // self.hash_size
        return hashes[step - 1 : end // self.hash_size : step]

    def whole_keys(
        self, hashes: Sequence[BlockHash], position: int, length: int, beside: int = 0
    ) -> list[Key]:
        """The whole windows and states that a request of `length` needs to resume.

        Those that a point at `beside` has are left out, and so are those that the
        retention interval keeps whatever the points are.
        """
        keys: list[Key] = []
        for group in self.sparse:
            step, suffix = group.block_size // self.hash_size, group.suffixes[0]
            own = self._whole_blocks(group, position, length)
            other = self._whole_blocks(group, beside, length) or range(0)
            below = range(own.start, min(own.stop, other.start))
            above = range(max(own.start, other.stop), own.stop)
            indices = [*below, *above]
            if self.interval != 0:
                is_kept = self._kept_by_interval(group, own.start, own.stop)
                indices = [idx for idx in indices if not is_kept[idx - own.start]]
            keys += [hashes[(idx + 1) * step - 1] + suffix for idx in indices]
        return keys

    def _whole_blocks(self, group: LikeGroups, position: int, length: int) -> range:
        first = self._first_block(group, position, length)
        return range(first, max(position // group.block_size, first))

    def _kept_by_interval(self, group: LikeGroups, start: int, end: int) -> list[bool]:
        size, config = group.block_size, group.config
        mask = config.manager_cls.reachable_block_mask(
            start, end, max(self.unit, size), size, config, self.interval
        )
        return [True] * (end - start) if mask is None else mask

    def partial_keys(self, hashes: Sequence[BlockHash], position: int) -> list[Key]:
        """The blocks, of any group, inside which a hit at `position` ends."""
        block_hash = self.hash_at(hashes, position)
        return [
            block_hash + suffix
            for suffix, group in self._by_suffix.items()
            if position % group.block_size
        ]

    def state_keys(self, block_hash: BlockHash) -> list[Key]:
        return [block_hash + g.suffixes[0] for g in self.sparse if g.has_states]

    def edge_keys(
        self, hashes: Sequence[BlockHash], position: int, length: int
    ) -> Iterable[Key]:
        """The ends of each window, and the states. If they are cached, so is the
        point, as a rule."""
        for group in self.sparse:
            size, first = group.block_size, self._first_block(group, position, length)
            if first < cdiv(position, size):
                for end in {min((first + 1) * size, position), position}:
                    yield self.hash_at(hashes, end) + group.suffixes[0]

    def group_of(self, key: Key) -> LikeGroups:
        return self._by_suffix[key[-_ID_BYTES:]]

    def count_page_blocks(self, num_tokens: int) -> float:
        """The blocks that full attention takes for so many tokens."""
        return num_tokens / self.page * self.page_blocks

    def count_blocks(self, keys: Iterable[Key]) -> int:
        groups = self._by_suffix
        return sum([len(groups[key[-_ID_BYTES:]].suffixes) for key in keys])

    def of_every_group(self, keys: Iterable[Key]) -> list[Key]:
        """The keys themselves, and those that they stand for."""
        return [
            key[:-_ID_BYTES] + suffix
            for key in keys
            for suffix in self.group_of(key).suffixes
        ]

    @staticmethod
    def _first_block(group: LikeGroups, position: int, length: int) -> int:
        manager, length = group.config.manager_cls, max(length, position + 1)
        first_token = manager.first_needed_token(group.config, position, length)
        return first_token // group.block_size
