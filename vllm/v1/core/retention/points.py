# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Resume points, and the blocks that they claim.

   JUNCTION                 SLACK   PROMPT  TIP       REPLY
|-----|---:--|-----|-----|-----|--:----|----':-------'    | is a block boundary
          ^ BRANCH: a shared prefix ends     ^ the prompt ends
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum

from vllm.utils.gc_utils import gc_untrack, untracked_list
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockClaim, KVCacheBlock


class Kind(IntEnum):
    """A point takes blocks from kinds up to its own, and from all up to REPLY."""

    # Extra points, which the retention interval lacks.
    SLACK = 0
    TIP = 1
    REPLY = 2
    BRANCH = 3
    # The retention interval's. The next turn supersedes a PROMPT.
    PROMPT = 4
    JUNCTION = 5


@dataclass(slots=True, eq=False)
class Point(BlockClaim):
    kind: Kind
    position: int
    base: int  # Where a request that gets here would hit with no extra point.
    time: int = 0  # When its blocks last joined the LRU.
    size: int = 0  # No fewer than the blocks that have this claim.


@dataclass(slots=True, eq=False)
class Turn:
    """The points that belong to one request of a conversation."""

    length: int  # Of its prompt.
    points: list[Point] = field(default_factory=list)
    is_continued: bool = False
    is_given_up: bool = False


class Claims:
    """Gives points their blocks, and keeps the extra ones within `share` blocks."""

    def __init__(self, pool: BlockPool, share: int, is_sparse: bool) -> None:
        self.pool = pool
        self.share = share
        self.is_sparse = is_sparse
        # Oldest first. Spare ones count, to show what keeping them would take.
        self._extras: OrderedDict[Point, None] = OrderedDict()
        self.num_extra_blocks = 0

    def take(self, point: Point, blocks: Iterable[KVCacheBlock]) -> None:
        """Claim the blocks that no stronger point has. All become the most recently
        used, as they would by a hit."""
        is_extra, rank = point.kind < Kind.PROMPT, max(point.kind, Kind.REPLY)
        gc_untrack(point).block_ids = untracked_list()  # Never part of a cycle.
        free = []
        for block in blocks:
            old = block.claim
            # A denser interval may have kept a block with no claim for its own sake.
            is_taken = bool(old) or self.is_sparse or point.kind == Kind.JUNCTION
            if isinstance(old, Point):
                is_taken = old.is_spare or old.kind <= rank and not point.is_spare
                if is_taken:
                    old.size -= 1
                    self.num_extra_blocks -= old in self._extras
            if is_taken:
                block.claim = point
                point.block_ids.append(block.block_id)
            if not block.ref_cnt and (is_taken or not is_extra):
                free.append(block)
        self.pool.requeue_blocks(free)
        point.size += len(point.block_ids)
        if is_extra and point.size:
            self._extras[point] = None
            self.num_extra_blocks += point.size
            self._trim(point.time)

    def _trim(self, time: int) -> None:
        while self._extras:
            oldest = next(iter(self._extras))
            is_evicted = time - oldest.time > self.pool.num_gpu_blocks
            # Points that have lost all their blocks must not pile up either.
            count = max(self.num_extra_blocks, len(self._extras))
            if oldest.size and count <= self.share and not is_evicted:
                return
            self.release(oldest)

    def release(self, point: Point) -> None:
        """Make the point's blocks spare."""
        if point in self._extras:
            del self._extras[point]
            self.num_extra_blocks -= point.size
        if not point.is_spare:
            point.is_spare = True
            self._requeue(point)

    def renew(self, points: Iterable[Point], time: int) -> None:
        """Move the points to the young end of the LRU."""
        for point in points:
            point.time = time
            if not point.is_spare:
                self._requeue(point)

    def _requeue(self, point: Point) -> None:
        blocks = self.pool.blocks
        point.block_ids[:] = [i for i in point.block_ids if blocks[i].claim is point]
        if point.kind >= Kind.PROMPT:
            point.size = len(point.block_ids)
        self.pool.requeue_blocks(map(blocks.__getitem__, point.block_ids))
