# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What earlier requests left, so that a new one can say what it gained or lost."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence

from vllm.utils.gc_utils import gc_untrack
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.retention.ledger import Ledger
from vllm.v1.core.retention.points import Claims, Kind, Point, Turn

# Turns weighed at a time, latest first, which spreads a backlog over many steps.
_BATCH = 16


class History:
    """Remembers a point for two turnovers of the pool: one cached, one evicted."""

    def __init__(self, claims: Claims) -> None:
        self.claims = claims
        self.capacity = claims.pool.num_gpu_blocks
        self.ledger = Ledger(self.capacity)
        # A shared point has no turn.
        self._points: OrderedDict[BlockHash, tuple[Point, Turn | None]] = OrderedDict()
        self._superseded: deque[Turn] = deque(maxlen=self.capacity)

    @property
    def time(self) -> int:
        return self.claims.pool.num_evictions

    def add(self, block_hash: BlockHash, point: Point, turn: Turn | None) -> None:
        self._points[block_hash] = gc_untrack((point, turn))
        self._points.move_to_end(block_hash)
        while len(self._points) > self.capacity or (
            next(iter(self._points.values()))[0].time < point.time - 2 * self.capacity
        ):
            self._points.popitem(last=False)

    def find(self, hashes: Sequence[BlockHash]) -> Iterator[tuple[Point, Turn | None]]:
        """The points among these hashes, last first."""
        known = filter(self._points.__contains__, reversed(hashes))
        return map(self._points.__getitem__, known)

    def book(self, hashes: Sequence[BlockHash], hit: int, lru_size: int = 0) -> None:
        """Book a request that could have had these hashes, and got `hit` tokens."""
        ledger, found = self.ledger, self.find(hashes)
        ledger.advance(self.time, lru_size or self.capacity)
        point, turn = next(found, (None, None))
        if point is None:
            return
        if hit >= point.base and point.kind == Kind.BRANCH:
            ledger.branches_earned += point.position - point.base
        elif hit >= point.base:
            ledger.extras_earned += point.position - point.base
        if turn and turn.is_given_up:
            ledger.superseded_earned += max(point.base - hit, 0)
        elif hit < point.base and point.time < self.time:
            ledger.lost += point.base - hit
        if turn and turn.is_continued and hit >= point.base:
            below = (p.base for p, t in found if not (t and t.is_continued))
            ledger.superseded_earned += max(point.base - next(below, 0), 0)

    def supersede(self, turn: Turn, length: int) -> None:
        """The next turn, a prompt of `length` tokens, has cached its own points."""
        for point in turn.points:
            if point.kind < Kind.PROMPT and point.position <= length:
                self.claims.release(point)
        turn.points[:] = (p for p in turn.points if p.kind == Kind.PROMPT and p.size)
        if turn.points and self.claims.is_sparse:
            self.ledger.num_superseded_blocks += sum(p.size for p in turn.points)
            self._superseded.appendleft(turn)
        start = self.time - self.capacity  # The LRU has evicted what is older.
        while self._superseded and self._superseded[-1].points[-1].time < start:
            self._superseded.pop()
        for _ in range(min(len(self._superseded), _BATCH) if self.ledger.price else 0):
            points = self._superseded[0].points
            if self.ledger.superseded_pay(max(p.position for p in points)):
                self._superseded.rotate(-1)
            else:
                self._superseded.popleft().is_given_up = True
                for point in points:
                    self.claims.release(point)
