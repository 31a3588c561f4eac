# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Chooses each request's resume points, and caches them as it reaches them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.utils.gc_utils import gc_untrack
from vllm.utils.math_utils import cdiv, round_down
from vllm.v1.core.kv_cache_utils import KVCacheBlock, partial_hash_hits_enabled
from vllm.v1.core.retention.history import History
from vllm.v1.core.retention.points import Claims, Kind, Point, Turn
from vllm.v1.core.retention_policy import RetentionPolicy
from vllm.v1.core.single_type_kv_cache_manager import (
    MambaManager,
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig, get_reusable_prefix_length
from vllm.v1.request import Request, RequestStatus

# A follow-up often replaces a prompt's last few tokens, such as a chat template's
# generation prompt. It counts as the next turn if it replaces up to this many.
PROMPT_SLACK = 64


@dataclass(slots=True)
class _Progress:
    """How far an admitted request has got."""

    turn: Turn
    predecessor: Turn | None
    pending: list[tuple[Point, Turn | None]]  # With their owners, last first.
    prompt: int  # The position of its PROMPT point.
    junction: int
    num_cached_tokens: int
    num_spare_tokens: int
    renewed: int  # The pool's `num_evictions` when its points were last renewed.


class AdaptivePolicy(RetentionPolicy):
    learns_branches = True

    def __init__(
        self, config: KVCacheConfig, managers: Sequence[SingleTypeKVCacheManager]
    ) -> None:
        groups = config.kv_cache_groups
        cached = [m for m, g in zip(managers, groups) if g.prefix_cacheable]
        self.windows = [m for m in cached if isinstance(m, SlidingWindowManager)]
        self.mambas = [m for m in cached if isinstance(m, MambaManager)]
        self.sparse: list[SingleTypeKVCacheManager] = [*self.mambas, *self.windows]
        first = self.sparse[0]
        self.pool = first.block_pool
        # These keep every whole block anyway.
        self.dense = [
            m for m in cached if m not in self.sparse and m.block_pool is self.pool
        ]
        self.unit = first.cache_hit_alignment_tokens
        # Where the retention interval's points lie.
        self.grid = first.scheduler_block_size
        if self.mambas and self.unit < self.grid:
            self.grid = math.lcm(*(m.block_size for m in self.mambas))
        # Some layouts have a tip with no `prefix_match_unit`.
        self.is_tip_extra = not partial_hash_hits_enabled(
            groups,
            math.gcd(*(m.block_size for m in cached)),
            max(m.dcp_world_size for m in managers),
            [type(m) for m in managers],
        )
        self.is_sparse = config.prefix_cache_retention_interval == 0
        self.has_spares = self.is_sparse and config.allows_spare_blocks
        self.share = int(config.prefix_cache_extra_share * (config.num_blocks - 1))
        self._spare_step = max(self.unit, min(m.block_size for m in self.sparse))
        self.reset()

    def reset(self) -> None:
        self.claims = Claims(self.pool, self.share, self.is_sparse)
        self.history = History(self.claims)
        self._running: dict[str, _Progress] = {}
        # Spare blocks cost time and a Mamba stop a step, so each needs recent use.
        self._spares_until, self._slack_margin = self._horizon, 0
        self._branch_until = self._slack_until = self._prompt_until = 0

    @property
    def _horizon(self) -> int:
        return self.history.time + 2 * self.history.capacity

    def _pays(self, kind: Kind) -> bool:
        return kind >= Kind.PROMPT or self.history.ledger.extras_pay(
            self.claims.num_extra_blocks, is_branch=kind == Kind.BRANCH
        )

    def _tip(self, length: int) -> int:
        lookahead = self.pool.num_hash_lookahead_tokens
        return round_down(get_reusable_prefix_length(length, lookahead), self.unit)

    def _slack(self, length: int) -> int:
        return round_down(length - PROMPT_SLACK, self.unit)

    def _turn_ending_at(self, point: Point | None, turn: Turn | None) -> Turn | None:
        """The turn that a request continues, if this is its last known point."""
        if point and turn and point.position >= self._slack(turn.length):
            return None if turn.is_continued else turn
        return None

    def plan(self, request: Request, hit: int, shared: int) -> None:
        request.resume_points, pays = (), self._pays(Kind.TIP)
        # A connector may store a tip that this pool has no room for.
        request.keeps_tip_state = pays or not (self.is_tip_extra and self.has_spares)
        # A streaming session's prompt grows, and a preempted request had its turn.
        if request.resumable or request.num_preemptions:
            return
        points, length, time = [], request.num_prompt_tokens, self.history.time
        if shared > hit and shared % self.grid and self._pays(Kind.BRANCH):
            size = self.pool.hash_block_size
            start = max(self._slack(shared) // size - 1, 0)
            near = self.history.find(request.block_hashes[start : shared // size])
            point, turn = next(near, (None, None))
            is_known = point and point.kind == Kind.BRANCH
            if is_known or (
                time < self._branch_until and not self._turn_ending_at(point, turn)
            ):
                points.append(round_down(shared, self.unit))
        is_near_end = length - self._tip(length) <= self._slack_margin
        if pays and (not self.mambas or (time < self._slack_until and is_near_end)):
            points.append(self._slack(length))
        if time < self._prompt_until:  # Or the backend may export only the tip.
            points.append(round_down(self._tip(length), self.grid))
        request.resume_points = [p for p in points if 0 < p < length]

    def on_admit(self, request: Request, hit: int) -> None:
        if request.resumable or request.request_id in self._running:
            return
        shared = round_down(max(hit, request.shared_prefix_boundary), self.unit)
        predecessor = None
        if not request.num_preemptions:
            predecessor = self._learn_from(request, hit, shared)

        length = request.num_prompt_tokens
        turn, tip = gc_untrack(Turn(length)), self._tip(length)
        gc_untrack(turn.points)
        shared = min(shared, tip)  # Past its prompt, a step's writes go unrecorded.
        # With no full attention to hit, a spare block stands in for no junction.
        junction = shared if self.dense else min(request.shared_prefix_boundary, tip)
        junction, prompt = round_down(junction, self.grid), round_down(tip, self.grid)
        # Where two meet, the later in this list counts.
        wanted = [
            *((Kind.BRANCH, position, None) for position in request.resume_points),
            (Kind.SLACK, self._slack(length), turn),
            (Kind.TIP if predecessor else Kind.BRANCH, shared, predecessor),
            (Kind.TIP if self.is_tip_extra else Kind.PROMPT, tip, turn),
            (Kind.PROMPT, junction, predecessor),
            (Kind.PROMPT, round_down(length, self.grid), turn),  # For an extension,
            (Kind.PROMPT, prompt, turn),  # and for a resend.
        ]
        if not predecessor or junction + self.grid <= self._slack(predecessor.length):
            wanted.append((Kind.JUNCTION, junction, None))
            if not predecessor and any(m.shared_prefix_checkpoint for m in self.mambas):
                wanted.append((Kind.JUNCTION, shared, None))
        pending = {}
        for kind, position, owner in wanted:
            base = position
            if kind < Kind.PROMPT:
                base = max(p for p in (0, junction, prompt) if p <= max(position, 0))
            pending[position] = Point(kind, position, base), owner
        self._running[request.request_id] = _Progress(
            turn,
            predecessor,
            [pending[p] for p in sorted(pending, reverse=True) if p > 0],
            prompt,
            junction,
            num_cached_tokens=0,
            num_spare_tokens=round_down(hit, self._spare_step),
            renewed=self.pool.num_evictions,
        )

    def _learn_from(self, request: Request, hit: int, shared: int) -> Turn | None:
        """Book the request's hit, and return the turn that it continues."""
        end = request.get_max_cache_hit_length() // self.pool.hash_block_size
        hashes = request.block_hashes[:end]
        self.history.book(hashes, hit, self.pool.get_num_free_blocks() + 1)
        point, turn = next(self.history.find(hashes), (None, None))
        if shared > (point.base if point else 0):
            self._spares_until = self._horizon
        if point and point.kind == Kind.BRANCH:
            self._branch_until = self._horizon
        below_tip = point and turn and point.position < self._tip(turn.length)
        if below_tip and self.mambas and self.is_tip_extra and self.unit < self.grid:
            self._prompt_until = self._horizon
        if point and (turn := self._turn_ending_at(point, turn)):
            turn.is_continued = True
            # With no extra point, this request would have used these.
            prompts = (p for p in turn.points if p.kind == Kind.PROMPT)
            self.claims.renew(prompts, self.history.time)
            if point.kind == Kind.SLACK:
                # That prompt's tip lay among the tokens that this one replaces.
                margin = 2 * (turn.length - self._tip(turn.length)) + 1
                self._slack_margin = max(self._slack_margin // 2, margin)
                self._slack_until = self._horizon
        return turn

    def on_cached(self, request: Request, num_tokens: int) -> None:
        if (progress := self._running.get(request.request_id)) is None:
            return
        progress.num_cached_tokens = max(progress.num_cached_tokens, num_tokens)
        if (
            progress.pending
            or num_tokens >= progress.num_spare_tokens + self._spare_step
        ):
            self._advance(request, progress)
        # A request frees its points as it passes them. Keep them from ageing out
        # before it ends, which takes no block from admission.
        age = self.pool.num_evictions - progress.renewed
        if 2 * age > self.pool.free_block_queue.num_free_blocks:
            progress.renewed += age
            if self.history.ledger.price:
                self.claims.renew(progress.turn.points, self.history.time)

    def _advance(self, request: Request, progress: _Progress) -> None:
        time = self.history.time
        num_hashed_tokens = len(request.block_hashes) * self.pool.hash_block_size
        end = round_down(min(progress.num_cached_tokens, num_hashed_tokens), self.unit)
        if self.has_spares and time < self._spares_until:
            for manager in self.sparse:
                manager.cache_spare_blocks(request, progress.num_spare_tokens, end)
        progress.num_spare_tokens = round_down(end, self._spare_step)

        # A point's window is still whole in the step that reaches it.
        reached = []
        while progress.pending and progress.pending[-1][0].position <= end:
            reached.append(progress.pending.pop())
        for point, owner in sorted(reached, key=lambda entry: -entry[0].kind):
            if point.base and self._states(request, point.base) is None:
                point.base = 0  # No state was kept there, so none can be lost.
            self._cache(request, progress, point, owner)
        if progress.predecessor and end >= self._tip(progress.turn.length):
            self.history.supersede(progress.predecessor, progress.turn.length)
            progress.predecessor = None

    def _cache(
        self, request: Request, progress: _Progress, point: Point, owner: Turn | None
    ) -> None:
        position, prompt = point.position, progress.prompt
        point.time = self.history.time
        is_tip = point.kind == Kind.TIP and owner is progress.turn
        if is_tip and prompt and self._states(request, prompt) is None:
            # The backend exported this state in place of the PROMPT's.
            point.kind, point.base = Kind.PROMPT, position
        states = self._states(request, position)
        point.is_spare = not self._pays(point.kind) or (
            states is None and point.kind < Kind.PROMPT
        )
        blocks: list[KVCacheBlock] = []
        # The managers cache a tip's and a branch's last blocks even with no state.
        if states is not None or point.kind in (Kind.TIP, Kind.BRANCH):
            # Most of a window may be the PROMPT's, which claims those blocks itself.
            is_whole = position == prompt or point.kind == Kind.JUNCTION
            is_whole |= point.kind == Kind.REPLY and position < prompt
            blocks = self._attention(request, position, 0 if is_whole else prompt)
            blocks += states or ()
        if is_tip and states is None:
            point.size = len(self.mambas)  # What it would take.
        if point.kind < Kind.BRANCH and owner is progress.turn:
            # The retention interval keeps a reply's last state, and what an earlier
            # turn has of this window. If that may be given up, this turn takes it.
            at_risk = blocks if self.history.ledger.price else ()
            kept = [b for b in at_risk if getattr(b.claim, "kind", 0) == Kind.PROMPT]
            if point.kind == Kind.REPLY and position > prompt and states:
                kept += states
                point.base = point.base if self.windows else position
            if kept:
                owner.points.append(Point(Kind.PROMPT, position, position, point.time))
                self.claims.take(owner.points[-1], kept)
        self.claims.take(point, blocks)
        if owner:
            owner.points.append(point)
        block_hash = request.block_hashes[position // self.pool.hash_block_size - 1]
        self.history.add(block_hash, point, owner)

    def _states(self, request: Request, position: int) -> list[KVCacheBlock] | None:
        found = [m.cache_resume_blocks(request, position, ()) for m in self.mambas]
        return [state for (state,) in found] if all(found) else None

    def _attention(
        self, request: Request, position: int, other: int
    ) -> list[KVCacheBlock]:
        """The attention blocks that a hit needs at `position` but not at `other`."""
        blocks = []
        for manager in self.dense:
            idx, offset = divmod(position, size := manager.block_size)
            found = offset and manager.cache_resume_blocks(request, position, [idx])
            # A whole block belongs to every longer prefix, and not to one point.
            blocks += [b for b in found or () if (b.block_hash_num_tokens or 0) % size]
        for manager in self.windows:
            size, length = manager.block_size, max(position, request.num_prompt_tokens)
            first, skip = (
                manager.first_needed_token(manager.manager_config, end, length) // size
                for end in (position, other)
            )
            above = max(first, min(other, position) // size)
            indices = [
                *range(first, min(skip, above)),
                *range(above, cdiv(position, size)),
            ]
            blocks += manager.cache_resume_blocks(request, position, indices)
        return blocks

    def on_free(self, request: Request) -> None:
        progress = self._running.pop(request.request_id, None)
        has_failed = request.status == RequestStatus.FINISHED_ERROR
        if progress is None or has_failed or not request.is_finished():
            return
        points = progress.turn.points
        for manager in self.mambas:
            if progress.prompt and any(p.kind == Kind.TIP for p in points):
                # Supersede the PROMPT's state, as if there were no tip.
                manager.track_turn(request, progress.junction, progress.prompt)
            manager.cache_blocks_on_free(request)
        # Only tokens that a finished step computed and that `on_cached` has seen
        # count: not a load, rejected drafts or an uncommitted diffusion canvas.
        end = min(
            progress.num_cached_tokens,
            request.num_computed_tokens - request.num_in_flight_tokens,
            len(request.block_hashes) * self.pool.hash_block_size,
        )
        position = round_down(end, self.grid if self.mambas else self.unit)
        base = progress.prompt if position >= progress.prompt else progress.junction
        if position > (progress.turn.length if position >= progress.prompt else base):
            reply = Point(Kind.REPLY, position, base)
            self._cache(request, progress, reply, progress.turn)
        if self.history.ledger.price:
            # Its full attention joins the LRU now, and is of no use without them.
            self.claims.renew(points, self.history.time)
