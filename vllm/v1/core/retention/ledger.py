# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether extra and superseded points are worth their blocks, by recent traffic."""

import math

# The accounts cover about this many turnovers of the cache.
MEMORY = 4


class Ledger:
    """Sets one price on a block, and holds what the points earn against it.

    The price is the tokens lately lost to eviction, for each block of the LRU.
    While it is 0, all points pay. Time is counted in blocks that have left the
    cache, and all else in tokens of prefill.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.lru_size = capacity
        self.lost = 0.0
        self.extras_earned = 0.0
        self.branches_earned = 0.0  # Apart, so that they don't pay for unused tips.
        self.superseded_earned = 0.0
        self.num_superseded_blocks = 0.0
        self._time = 0

    def advance(self, time: int, lru_size: int) -> None:
        """`lru_size` leaves out the blocks that running requests hold."""
        self.lru_size = lru_size
        decay = math.exp((self._time - time) / (MEMORY * self.capacity))
        self._time = time
        self.lost *= decay
        self.extras_earned *= decay
        self.branches_earned *= decay
        self.superseded_earned *= decay
        self.num_superseded_blocks *= decay

    @property
    def price(self) -> float:
        return int(self.lost) / self.lru_size

    def extras_pay(self, num_blocks: int, is_branch: bool = False) -> bool:
        earned = self.branches_earned if is_branch else self.extras_earned
        return earned >= self.price * num_blocks

    def superseded_pay(self, position: int) -> bool:
        """Each is allowed part of a return to its `position`, so that a small loss
        does not put large hits at risk."""
        num_blocks = self.num_superseded_blocks / MEMORY
        return self.superseded_earned + position / MEMORY >= self.price * num_blocks
