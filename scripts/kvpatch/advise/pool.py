"""How many blocks a pool has: the user's, and that of each replay."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from kvpatch.advise.choice import Variant
from kvpatch.advise.deployment import Shape
from kvpatch.advise.description import MAX_BLOCKS
from kvpatch.advise.job import Job
from kvpatch.advise.trials import Trial
from kvpatch.errors import UsageError
from kvpatch.sim import Layout
from kvpatch.traffic import replay
from kvpatch.traffic.trace import Trace

DEFAULT_BYTES = 20 << 30
DEFAULT_TOKENS = 1_000_000
_POOL_FACTORS = 0.5, 2, 4
_TIER_FACTOR = 4
"""The CPU tier that is tried, in pools. It also holds what the pool does."""
_AMPLE = 20
"""In so many times what the traffic fills, even the policy's small share holds it."""


@dataclass(frozen=True)
class Room:
    """A pool, as a multiple of the user's, and a CPU tier behind it."""

    factor: float = 1
    tier_blocks: int = 0


def given_blocks(job: Job, shape: Shape) -> int | None:
    """Stop where vLLM would not start with the pool that the user gave."""
    if job.memory and not shape.block_bytes:
        problem = "--kv-cache-memory needs block_bytes=N in the layout"
        raise UsageError(f"{problem}: add it, or give --kv-cache-tokens")
    if job.memory and shape.block_bytes:
        found = job.memory // shape.block_bytes
    elif shape.blocks and not job.tokens:
        found = shape.blocks
    elif tokens := job.tokens or job.logged_tokens:
        found = math.ceil(tokens / shape.tokens_per_block - 1e-6)
    else:
        return None
    if not _starts(shape, found):
        raise UsageError(
            f"one request of {shape.layout.max_model_len:,} tokens needs a pool of "
            f"{shape.size_of(shape.min_blocks)}: give a larger one, or a smaller "
            "--max-model-len after --"
        )
    return found


def _starts(shape: Shape, blocks: float) -> bool:
    """Stock counts the null block in, and starts with one block fewer."""
    return blocks >= shape.min_blocks - 1


def _guessed_blocks(shape: Shape) -> int:
    if shape.block_bytes:
        return max(DEFAULT_BYTES // shape.block_bytes, shape.min_blocks)
    return max(round(DEFAULT_TOKENS / shape.tokens_per_block), shape.min_blocks)


class Pools:
    def __init__(
        self,
        job: Job,
        shapes: dict[bool, Shape],
        traffic: Trace,
        smallest_pool: Callable[[bool, Layout], int],
    ) -> None:
        self._shapes, self._traffic = shapes, traffic
        self.shape = shape = shapes[True]
        self.starts_full = not job.fresh_pool
        given = given_blocks(job, shape)
        self.blocks = given or _guessed_blocks(shape)
        self.users_room = Room(1, self._blocks_in(shape.tier_bytes))
        self._layouts: dict[bool, Layout] = {}
        """Each side's, with the least pool that fits every request."""
        for patched, own in shapes.items():
            longest = traffic.workload.longest + own.layout.spec_tokens + 2
            layout = replace(own.layout, unit=None, max_model_len=longest)
            for_copies = 2 * len(layout.groups)
            least = smallest_pool(patched, layout) + for_copies
            self._layouts[patched] = replace(layout, num_blocks=least)

        self.notes = []
        if not given:
            advice = "give --kv-cache-memory or --kv-cache-tokens"
            self.notes.append(f"The pool is a guess: {advice}.")
        elif not (job.memory or job.tokens or shape.blocks):
            self.notes.append("The pool is the log's `KV cache size`.")
        if self.users_room.tier_blocks:
            self.notes.append(
                "Every row has your --kv-offloading-size. Its hits count."
            )
        if self.blocks * traffic.share < (least := self._layouts[True].num_blocks):
            remark = f"The pool is raised to {least:,} blocks, to fit every prompt."
            if traffic.share < 1:
                remark += (
                    " The sample is too small for this pool: raise --max-requests."
                )
            self.notes.append(remark)
        elif traffic.share < 1:
            percent = f"{100 * traffic.share:.2g}"
            self.notes.append(f"The sample runs in {float(percent):g}% of the pool.")

    def gibibytes(self, blocks: int) -> float:
        """On all devices together, as --kv-offloading-size counts. 0 if unknown."""
        return blocks * (self.shape.block_bytes or 0) * self.shape.workers / (1 << 30)

    def _blocks_in(self, size: float) -> int:
        return int(size / (1 << 30) / self.gibibytes(1) + 1e-6) if size else 0

    def other_rooms(self) -> list[Room]:
        own_tier = self.users_room.tier_blocks
        tier = max(_TIER_FACTOR * self.blocks, 2 * own_tier)
        as_typed = float(f"{self.gibibytes(tier):.2g}")
        rooms = [Room(factor, own_tier) for factor in _POOL_FACTORS]
        rooms.append(Room(1, self._blocks_in(as_typed * (1 << 30)) or tier))
        return [*rooms, Room()] if own_tier else rooms

    def trial(self, variant: Variant, room: Room) -> Trial | str:
        """Return what to replay, or why that can't be done."""
        layout, own = self._layouts[variant.patched], self._shapes[variant.patched]
        # The sides have the same memory, but may cut it into different blocks.
        scale = (self.shape.block_bytes or 1) / (own.block_bytes or 1)
        scale *= self._traffic.share
        blocks = math.floor(self.blocks * room.factor * scale)
        if room.factor < 1 and not _starts(self.shape, self.blocks * room.factor):
            return "vLLM would not start with this --max-model-len"
        if room.factor != 1 and blocks < layout.num_blocks:
            return "the sample's share of it is too small: raise --max-requests"
        # More blocks than this change no hit, and take time to fill.
        roomy = replay.roomy_pool(self._traffic.workload, layout, layout.num_blocks)
        ample = max(2 * roomy, min(_AMPLE * roomy, MAX_BLOCKS))
        blocks = min(max(blocks, layout.num_blocks), ample)
        if blocks > MAX_BLOCKS:
            return f"the limit is a pool of {MAX_BLOCKS:,} blocks: lower --max-requests"
        layout = variant.applied_to(replace(layout, num_blocks=blocks))
        tier = min(math.ceil(room.tier_blocks * scale), ample)
        return Trial(variant.patched, layout, tier, self.starts_full)
