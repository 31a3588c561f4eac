# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
from bisect import bisect_left
from collections.abc import Iterator

from vllm.utils.gc_utils import gc_untrack
from vllm.v1.core.kv_cache_utils import (
    BlockHash,
    BlockHashList,
    BlockHashWithGroupId,
    make_block_hash_with_group_id,
)

# Blocks compared in one lookup: the latest that start with the same unit.
MAX_CANDIDATES = 8


class BlockPrefixIndex:
    """Finds the cached attention block that shares most tokens with a request's.

    A key for every unit would multiply the pool's keys and KV events by
    `block_size / unit`. Instead, the blocks that start with the same unit form a
    linked list. It holds only ints and bytes, which the cyclic GC does not visit.
    Block 0, the null block, ends a list.
    """

    def __init__(self, num_blocks: int, units_per_block: dict[int, int]) -> None:
        self._units_per_block = units_per_block  # By group id.
        self._latest: dict[BlockHashWithGroupId, int] = gc_untrack({})
        # By block id.
        self._older = gc_untrack([0] * num_blocks)
        self._newer = gc_untrack([0] * num_blocks)
        self._first_unit: list[BlockHashWithGroupId | None] = gc_untrack(
            [None] * num_blocks
        )
        self._unit_hashes = gc_untrack([b""] * num_blocks)  # Concatenated.
        # Cached in this step, so not yet written.
        self._unwritten: set[int] = set()

    def add(
        self, hashes: list[BlockHash], end: int, block_id: int, group_id: int
    ) -> None:
        """Note that a block has been cached under `hashes[end - 1]`."""
        size = self._units_per_block[group_id]
        start = (end - 1) // size * size
        unit_hashes = b"".join(hashes[start:end])
        if size == 1 or len(unit_hashes) <= len(self._unit_hashes[block_id]):
            return
        self.remove(block_id)
        self._link(block_id, make_block_hash_with_group_id(hashes[start], group_id))
        self._unit_hashes[block_id] = unit_hashes
        self._unwritten.add(block_id)

    def move(self, src_id: int, dst_id: int) -> None:
        """Note that `dst_id` takes over the keys of `src_id`."""
        if first_unit := self._first_unit[src_id]:
            self._link(dst_id, first_unit)

    def _link(self, block_id: int, first_unit: BlockHashWithGroupId) -> None:
        older = self._older[block_id] = self._latest.get(first_unit, 0)
        self._newer[older], self._newer[block_id] = block_id, 0
        self._latest[first_unit] = block_id
        self._first_unit[block_id] = first_unit

    def remove(self, block_id: int) -> None:
        first_unit = self._first_unit[block_id]
        if first_unit is None:
            return
        older, newer = self._older[block_id], self._newer[block_id]
        self._older[newer], self._newer[older] = older, newer
        if not newer and older:
            self._latest[first_unit] = older
        elif not newer:
            del self._latest[first_unit]
        self._first_unit[block_id], self._unit_hashes[block_id] = None, b""

    def new_step_starts(self) -> None:
        self._unwritten.clear()

    def iter_units(
        self, hashes: BlockHashList, end: int, group_id: int
    ) -> Iterator[int]:
        """The units below `end`, last first, but only of blocks that have a key."""
        size, end = self._units_per_block[group_id], min(end, len(hashes))
        suffix = make_block_hash_with_group_id(BlockHash(b""), group_id)
        for start in reversed(range(0, end, size)):
            if hashes[start] + suffix in self._latest:
                yield from reversed(range(start, min(start + size, end)))

    def find(
        self, hashes: BlockHashList, start: int, end: int, group_id: int
    ) -> tuple[int, int]:
        """The block that holds most of the units `[start, end)`, and how many."""
        size = len(hashes[start])
        best_id = best_count = num_candidates = 0
        block_id = self._latest.get(
            make_block_hash_with_group_id(hashes[start], group_id), 0
        )
        while block_id and num_candidates < MAX_CANDIDATES:

            def differs(i: int, held: bytes = self._unit_hashes[block_id]) -> bool:
                return not held.startswith(hashes[start + i], i * size)

            if block_id not in self._unwritten:
                num_candidates += 1
                count = bisect_left(range(end - start), True, key=differs)
                if count > best_count:
                    best_id, best_count = block_id, count
            block_id = self._older[block_id]
        return best_id, best_count
