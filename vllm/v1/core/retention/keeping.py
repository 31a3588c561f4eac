# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Holds each rank's points to its limit, by releasing the oldest."""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from vllm.v1.core.retention.geometry import Key
from vllm.v1.core.retention.history import Record
from vllm.v1.core.retention.measuring import Limits
from vllm.v1.core.retention.points import ADDED_RANKS, Rank


class Keeper:
    """The points that take their turn in the LRU. It only says which blocks go."""

    def __init__(self) -> None:
        self._records: list[OrderedDict[Record, None]] = [OrderedDict() for _ in Rank]
        self.num_blocks = [0] * len(Rank)
        # Windows overlap, so a block goes only with the last point that needs it.
        self._num_users: Counter[Key] = Counter()

    def __contains__(self, record: Record) -> bool:
        return record in self._records[record.rank]

    def needs(self, key: Key) -> bool:
        return key in self._num_users

    def add(self, record: Record) -> None:
        self._records[record.rank][record] = None
        self.num_blocks[record.rank] += record.size
        self._num_users.update(record.keys)

    def remove(self, record: Record) -> list[Key]:
        """Returns the keys that no other point needs."""
        if record not in self:
            return []
        del self._records[record.rank][record]
        self.num_blocks[record.rank] -= record.size
        unused, num_users = [], self._num_users
        for key in record.keys:
            if count := num_users.pop(key) - 1:
                num_users[key] = count
            else:
                unused.append(key)
        return unused

    def trim(self, limits: Limits) -> Iterator[Key]:
        """Remove what is over the limits, and yield the keys to release."""
        num_blocks, by_rank = self.num_blocks, limits.by_rank
        for rank in (Rank.FALLBACK, Rank.EARLIER):
            while num_blocks[rank] > by_rank[rank]:
                yield from self.remove(self._oldest(rank))
        while True:
            over = [rank for rank in ADDED_RANKS if num_blocks[rank] > by_rank[rank]]
            if sum([num_blocks[rank] - by_rank[rank] for rank in over]) <= limits.share:
                return
            oldest = min(map(self._oldest, reversed(over)), key=lambda r: r.time)
            yield from self.remove(oldest)

    def _oldest(self, rank: Rank) -> Record:
        return next(iter(self._records[rank]))
