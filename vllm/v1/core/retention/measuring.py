# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds the limits under which recent requests would have hit most.

A point is still cached if the blocks used after it fit in the cache. `Depths` counts
those blocks for each rank, as if nothing were ever evicted. With that, `Ledger` can
tell what a request would have hit under any limits, so it knows what a limit gains
or loses before it is tried. A miss that no limits would have saved costs them all
the same, and so counts against none.
"""

import itertools
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vllm.utils.gc_utils import gc_untrack
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.retention.history import Record
from vllm.v1.core.retention.points import ADDED_RANKS, Rank

RESOLUTION = 32
"""A depth is exact to one part in this many."""
SAMPLED_PAGES = 2048
"""Of a full cache of attention pages, about this many are followed."""
MEMORY = 8
"""The ledger covers about this many turnovers of the cache."""
EDGE = 0.1
"""A depth is an estimate, so a point fades over this share of the room."""
HEADROOM = 0.1
"""The part of a hit that a limit earns only by being twice what the hit needed."""
LENDING_RISK = 1.0
"""Deep hits foretell deeper ones. Once hits reach the end of the LRU, added points get
a share of it only if they save this many times that share of the prefill."""
GIVING_UP_RISK = 2.0
"""Sparse retention's points are given up only to save this many average hits."""
SHARE_RISK = 0.01
"""Added points lose their share only if it costs this much of the prefill."""

UNLIMITED = 64.0
CHOICES = {
    Rank.KEPT: (UNLIMITED,),
    Rank.FALLBACK: (UNLIMITED, 0),
    Rank.EARLIER: (UNLIMITED, 1 / 4, 1 / 16, 0),
    Rank.SHARED: (0, 1 / 16, 1 / 4),
    Rank.LATEST: (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1),
    Rank.UNLIKELY: (0, 1 / 16, 1 / 4),
}
"""The limits to choose from, as shares of the room. Sparse retention's come first."""


class Depths:
    """How many blocks of each rank were last used at or after a time.

    Times are kept in spans, which grow longer as they sink, so that there are few.
    """

    def __init__(self, num_blocks: int, page_blocks: float) -> None:
        self.now = 0
        self._num_blocks = num_blocks
        self._starts = [0]
        self._blocks: list[list[float]] = [[0] for _ in Rank]  # By rank, then span.
        self._most_spans = RESOLUTION
        # Hashes are uniform, so their first byte picks a fair sample.
        sampled = SAMPLED_PAGES * page_blocks / num_blocks
        self._sampled_bytes = min(math.ceil(256 * sampled), 256)
        self._page_blocks = page_blocks * 256 / max(self._sampled_bytes, 1)
        self._page_times: dict[BlockHash, int] = gc_untrack({})

    @property
    def oldest(self) -> int:
        """What was last used before this time is evicted under any limits."""
        return self._starts[0]

    def tick(self) -> int:
        """Start a new time, and return it."""
        is_too_deep = sum(self._blocks[Rank.KEPT]) > 2 * self._num_blocks
        if is_too_deep or len(self._starts) > self._most_spans:
            self._compact()
        self.now += 1
        self._starts.append(self.now)
        for blocks in self._blocks:
            blocks.append(0)
        return self.now

    def add(self, time: int, rank: Rank, num_blocks: float) -> None:
        """Count blocks at a time, or with a negative number take them away."""
        if time >= self.oldest:
            self._blocks[rank][bisect_right(self._starts, time) - 1] += num_blocks

    def since(self, time: int) -> list[float]:
        span = max(bisect_right(self._starts, time) - 1, 0)
        return [sum(blocks[span:]) for blocks in self._blocks]

    def remove_pages(self, hashes: Iterable[BlockHash]) -> list[BlockHash]:
        """Take attention pages out of the order. Returns those that are followed."""
        sample = [each for each in hashes if each[0] < self._sampled_bytes]
        times = Counter(self._page_times.pop(each, -1) for each in sample)
        for time, count in times.items():
            self.add(time, Rank.KEPT, -count * self._page_blocks)
        return sample

    def use_pages(self, hashes: Iterable[BlockHash]) -> None:
        sample = self.remove_pages(hashes)
        self._page_times.update(dict.fromkeys(sample, self.now))
        self.add(self.now, Rank.KEPT, len(sample) * self._page_blocks)

    def _compact(self) -> None:
        """Join spans that are thin for their depth, and drop those out of reach."""
        starts: list[int] = []
        spans: list[np.ndarray] = []
        depth = np.zeros(len(Rank))
        newest_first = zip(reversed(self._starts), np.array(self._blocks).T[::-1])
        for start, span in newest_first:
            if depth[Rank.KEPT] > self._num_blocks:
                break
            depth += span
            if spans and (spans[-1] + span).sum() * RESOLUTION <= depth.sum():
                starts.pop()
                span = span + spans.pop()
            starts.append(start)
            spans.append(span)
        self._starts = starts[::-1]
        self._blocks = np.array(spans[::-1]).T.tolist()
        self._most_spans = 2 * len(starts) + RESOLUTION
        times = self._page_times.items()
        self._page_times = gc_untrack({k: t for k, t in times if t >= starts[-1]})


class Limits(NamedTuple):
    """In blocks."""

    by_rank: Sequence[float]
    share: float
    """What the added ranks may hold together, beyond their own limits."""


class Chance(NamedTuple):
    """A point at which a request could have resumed."""

    saving: int
    rank: Rank
    depths: Sequence[float]


def chances(
    passed: Iterable[Record], depths: Depths, elsewhere: int = 0
) -> Iterator[Chance]:
    """A request's last point of each rank, down to one that no limit releases.
    `elsewhere` is what another cache would have given it anyway."""
    ranks = set()
    for record in passed:
        if Rank.KEPT in ranks or record.position <= elsewhere:
            return
        if record.keys and record.rank not in ranks:
            ranks.add(record.rank)
            saving = record.position - elsewhere
            yield Chance(saving, record.rank, deepest(record, depths))


def deepest(record: Record, depths: Depths) -> Sequence[float]:
    """How deep a point has lain: while its request ran, or since."""
    since = depths.since(record.time)
    if record.turn is None or not record.turn.run_depths:
        return since
    in_run = record.turn.run_depths
    if record.position > record.turn.length:
        # A reply's points are young in the LRU, but it held a place for them.
        in_run = [in_run[rank] * (rank in ADDED_RANKS) for rank in Rank]
    return list(map(max, since, in_run))


def _combinations(adapts: bool) -> Iterator[tuple[float, ...]]:
    """A limit for each rank, and then whether added points have their share."""
    choices = [each if adapts else each[:1] for each in CHOICES.values()]
    for limits in itertools.product(*choices, (1, 0)):
        # Fallbacks go only where latest points take their place. They are the earlier
        # points of the next turn, so those go with them.
        can_drop_fallbacks = limits[Rank.LATEST] >= 1 / 4 and not limits[Rank.EARLIER]
        if limits[Rank.FALLBACK] or can_drop_fallbacks:
            yield limits


class Ledger:
    """The prefill that each combination of `CHOICES` would lately have saved."""

    def __init__(self, num_blocks: int, share: float, adapts: bool = True) -> None:
        self._num_blocks = num_blocks
        self._room = float(num_blocks)
        table = np.array(list(_combinations(adapts)), np.float32).T
        self._limits = limits = table[:-1].copy()  # By rank, then combination.
        self._has_share = table[-1] > 0
        self._shares = table[-1] * int(share * num_blocks)
        lent = sum(limits[rank] for rank in ADDED_RANKS)
        self._lending_risk = LENDING_RISK * np.minimum(lent, 0.5 + lent / 16)
        self._share_risk = SHARE_RISK * ~self._has_share
        given_up = 1 / (1 + 4 * limits[Rank.EARLIER]) + (limits[Rank.FALLBACK] == 0)
        self._hit_risk = GIVING_UP_RISK * given_up
        self._saved = np.zeros(len(self._shares))
        self._prefill = 0.0
        self._average_hit = 0.0
        self._deepest_hit = 0.0  # As a share of the room.
        self._choose(0)

    def _choose(self, combination: int) -> None:
        self._chosen: list[float] = self._limits[:, combination].tolist()
        self._chosen_share = int(self._shares[combination])
        has_room = self._has_share[combination] or any(self._chosen[Rank.LATEST :])
        # Whether a conversation's added points cost more than they save.
        self.is_crowded = not has_room

    @property
    def limits(self) -> Limits:
        return Limits([each * self._room for each in self._chosen], self._chosen_share)

    def note_room(self, num_blocks: float) -> None:
        """Running requests leave this many blocks. The LRU is cut to the least."""
        self._room = max(min(num_blocks, self._room + (num_blocks - self._room) / 8), 1)

    def age(self, num_blocks: float) -> None:
        """This many blocks have entered the cache."""
        decay = math.exp(-num_blocks / (MEMORY * self._num_blocks))
        self._saved *= decay
        self._prefill *= decay
        self._deepest_hit *= decay

    def book(self, chances: Sequence[Chance], prefill: int) -> None:
        """Credit each combination with the best of a request's chances, given best
        first. `prefill` is what the request computes."""
        covered: np.ndarray | float = 0.0
        for chance in chances:
            is_cached = np.maximum(self._survival(chance), covered)
            self._saved += chance.saving * (is_cached - covered)
            covered = is_cached
        self._prefill += prefill
        if chances:
            self._note_hit(chances[0])
        self._choose(int(np.argmax(self._saved - self._risk())))

    def _note_hit(self, best: Chance) -> None:
        gap = best.saving - self._average_hit
        self._average_hit += gap / 8 if self._average_hit else gap
        depth = best.depths[Rank.KEPT] / self._room
        if depth <= 1:
            self._deepest_hit = max(self._deepest_hit, depth)

    def _risk(self) -> np.ndarray:
        """What each combination must save, to be chosen over sparse retention's."""
        lending = self._lending_risk * (0.02 + self._deepest_hit**2)
        of_prefill = (lending + self._share_risk) * self._prefill
        return of_prefill + self._hit_risk * self._average_hit

    def _survival(self, chance: Chance) -> np.ndarray:
        """From 0 to 1, whether the point would be cached under each combination."""
        room, rank = self._room, chance.rank
        depths = np.array(chance.depths, np.float32)[:, None]
        held = np.minimum(self._limits * room, depths)
        excess = depths - held
        added_excess = excess[Rank.SHARED :].sum(0)
        depth = held.sum(0) + np.minimum(added_excess, self._shares)
        in_lru = np.minimum(np.maximum((room - depth) / (EDGE * room) + 0.5, 0), 1)
        in_limit = excess[rank] <= 0
        if rank not in ADDED_RANKS:
            return in_lru * in_limit
        in_limit |= added_excess <= self._shares
        has_headroom = self._limits[rank] * room + self._shares >= 2 * depths[rank]
        return in_lru * in_limit * (1 - HEADROOM + HEADROOM * has_headroom)
