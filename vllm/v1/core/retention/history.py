# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The resume points of recent requests, whether or not they are still cached."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from vllm.utils.gc_utils import gc_untrack
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.retention.geometry import Key
from vllm.v1.core.retention.points import Kind, Rank

MOST_FOUND = 12
"""A request is judged by this many of the last points that it passes."""


@dataclass(slots=True, eq=False)
class Turn:
    """One request of a conversation."""

    length: int
    checksum: int
    replies_return: bool
    run_depths: Sequence[float] = ()
    """How far its points sank between the end of its prompt and its own."""
    hashes: Sequence[BlockHash] = ()
    """Those of its own points. Holding the records would make a cycle."""
    left_behind: Sequence[BlockHash] = ()
    """Those of the last points on pages that the conversation has left behind."""
    opening: BlockHash | None = None
    """That of the point of the conversation's first turn that every turn renews."""
    is_continued: bool = False


@dataclass(slots=True, eq=False)
class Record:
    """A point that some request has passed."""

    block_hash: BlockHash
    position: int
    kind: Kind
    rank: Rank
    turn: Turn | None
    """None if conversations share it."""
    keys: Sequence[Key] = field(default=(), repr=False)
    """What a hit there needs. Empty if it was never cached."""
    borrowed: Sequence[Key] = field(default=(), repr=False)
    """The window of its turn's point on a page, in which the rest of its own lies."""
    size: int = 0
    """The blocks that it takes, beyond those of its turn's firmer points."""
    time: int = 0


class History:
    """Records by the hash at their position, oldest first."""

    def __init__(self, most_records: int) -> None:
        self._most_records = most_records
        self._records: OrderedDict[BlockHash, Record] = OrderedDict()

    def get(self, block_hash: BlockHash) -> Record | None:
        return self._records.get(block_hash)

    def find(self, hashes: Sequence[BlockHash]) -> list[Record]:
        """The last points that a request with these hashes passes, last first."""
        known = filter(self._records.__contains__, reversed(hashes))
        return [self._records[block_hash] for block_hash in islice(known, MOST_FOUND)]

    def owned_by(self, turn: Turn) -> list[Record]:
        """Those of a turn's points that no later request has taken over."""
        records = map(self._records.get, turn.hashes)
        return [record for record in records if record and record.turn is turn]

    def put(self, record: Record) -> Record | None:
        """Add a record, and return the one that it replaces."""
        old = self.pop(record.block_hash)
        self._records[record.block_hash] = gc_untrack(record)
        return old

    def pop(self, block_hash: BlockHash) -> Record | None:
        return self._records.pop(block_hash, None)

    def forget(self, before: int) -> Iterator[Record]:
        """Remove the records that are older than `before`, or too many."""
        while self._records:
            oldest = next(iter(self._records.values()))
            if oldest.time >= before and len(self._records) <= self._most_records:
                return
            yield self._records.pop(oldest.block_hash)
