# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The adaptive `RetentionPolicy`: it caches the points that a `Tracker` plans."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm.utils.math_utils import cdiv
from vllm.v1.core.retention import planning
from vllm.v1.core.retention.store import PoolStore
from vllm.v1.core.retention.tracker import Plan, Tracker
from vllm.v1.core.retention_policy import RetentionPolicy, Stops
from vllm.v1.core.single_type_kv_cache_manager import (
    MambaManager,
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus


@dataclass(slots=True)
class Progress:
    """How far an admitted request has got."""

    plan: Plan
    pending: list[int]
    """The positions that are still to be cached, last first."""
    is_prefilling: bool = True
    num_cached_tokens: int = 0
    released_position: int = 0


def can_keep_reply_window(manager: SlidingWindowManager) -> bool:
    """Whether holding a window for up to a unit longer costs next to nothing."""
    if manager.retention_interval is None:
        return False  # Dense retention has cached the blocks that decoding frees.
    unit, reach = manager.cache_hit_alignment_tokens, manager.num_retained_tokens
    most_blocks = cdiv(reach + 2 * unit, manager.block_size) + 1
    admitted_blocks = manager.max_admission_blocks_per_request or 0
    return unit <= max(64, (reach + 1) // 4) and most_blocks <= admitted_blocks


class AdaptivePolicy(RetentionPolicy):
    learns_branches = True

    def __init__(
        self, config: KVCacheConfig, managers: Sequence[SingleTypeKVCacheManager]
    ) -> None:
        self._share = config.prefix_cache_extra_share
        self._store = PoolStore(config, managers)
        self._geometry = self._store.geometry
        cached = self._store.managers
        self._mambas = [m for m in cached if isinstance(m, MambaManager)]
        self._attention = [m for m in cached if m not in self._mambas]
        self._windows = [m for m in cached if isinstance(m, SlidingWindowManager)]
        for manager in self._windows:
            manager.keeps_reply_window = can_keep_reply_window(manager)
        self.reset()

    def reset(self) -> None:
        self.tracker = Tracker(self._store, self._share)
        self._running: dict[str, Progress] = {}
        self._last_plan: tuple[tuple, Plan] | None = None

    def get_stops(self, request: Request, num_computed_tokens: int) -> Stops:
        if request.resumable or request.num_output_tokens:
            return Stops()
        if progress := self._running.get(request.request_id):
            wanted = progress.pending
        else:
            wanted = self._to_cache(self._plan(request, num_computed_tokens))
        end = planning.prompt_end(request.num_prompt_tokens, self._geometry)
        is_added = end % self._geometry.page and not self._geometry.exports_states
        return Stops(
            wanted,
            needless=end if is_added and self.tracker.ledger.is_crowded else None,
        )

    def _plan(self, request: Request, hit: int) -> Plan:
        """A request is asked about just before it is admitted, and while it waits."""
        state = request, hit, request.shared_prefix_boundary, self.tracker.depths.now
        if self._last_plan is None or self._last_plan[0] != state:
            self._last_plan = state, self.tracker.plan(request, hit)
        return self._last_plan[1]

    def _to_cache(self, plan: Plan) -> list[int]:
        """The wanted positions, last first. The managers see to the prompt's end."""
        end = planning.prompt_end(plan.prompt.length, self._geometry)
        positions = {point.position for point in plan.wanted()}
        return sorted(
            (position for position in positions if position < end), reverse=True
        )

    def on_admit(self, request: Request, hit: int) -> None:
        # A streaming session's prompt grows, so it has no end to plan for.
        if request.resumable or request.request_id in self._running:
            return
        plan = self._plan(request, hit)
        self._last_plan = None
        self.tracker.admit(request, plan, self._room(request))
        self._running[request.request_id] = Progress(plan, self._to_cache(plan))

    def _room(self, request: Request) -> int:
        """The free blocks, and those of this request that will join them cached."""
        own = sum(
            len(manager.req_to_blocks[request.request_id])
            for manager in self._attention
            if manager not in self._windows
        )
        return self._store.pool.get_num_free_blocks() + own

    def on_cached(self, request: Request, num_tokens: int) -> None:
        progress = self._running.get(request.request_id)
        if progress is None:
            return
        progress.num_cached_tokens = max(progress.num_cached_tokens, num_tokens)
        if not progress.is_prefilling:
            place = progress.plan.reply
            if place and place not in self.tracker.keeper:
                self._release_reply_state(request, progress)
            return
        while progress.pending and progress.pending[-1] <= num_tokens:
            position = progress.pending.pop()
            if request.num_computed_tokens < position == num_tokens:
                self._cache_states(request, position)
            self._cache_attention(request, position)
        if num_tokens >= request.num_prompt_tokens:
            progress.is_prefilling = False
            self.tracker.keep_prompt(request, progress.plan)

    def _release_reply_state(self, request: Request, progress: Progress) -> None:
        """Once a reply has lost its place, each state that it caches is spare."""
        geometry = self._geometry
        position = len(request.block_hashes) * geometry.hash_size
        if position <= max(progress.released_position, request.num_prompt_tokens):
            return
        keys = geometry.state_keys(request.block_hashes[-1])
        if all(map(self._store.find, keys)):
            progress.released_position = position
            if position % geometry.page:  # Sparse retention keeps the one on a page.
                self._store.release(keys)

    def on_free(self, request: Request) -> None:
        progress = self._running.pop(request.request_id, None)
        if progress is None or request.status == RequestStatus.FINISHED_ERROR:
            return
        # Only tokens that a finished step computed and that `on_cached` has seen
        # count: not a load, rejected drafts or an uncommitted diffusion canvas.
        end = min(
            progress.num_cached_tokens,
            request.num_computed_tokens - request.num_in_flight_tokens,
            len(request.block_hashes) * self._geometry.hash_size,
        )
        end = max(end, 0)
        if request.is_finished():
            self._cache_reply(request, progress.plan, end)
        self.tracker.end(request, progress.plan, end)

    def _cache_reply(self, request: Request, plan: Plan, end: int) -> None:
        for mamba in self._mambas:
            mamba.cache_blocks_on_free(request)
        for point in planning.plan_reply(plan.prompt, end, self._geometry):
            if point.position == end < request.num_prompt_tokens:
                self._cache_states(request, end, whole_only=True)
            self._cache_attention(request, point.position)

    def _cache_states(
        self, request: Request, position: int, whole_only: bool = False
    ) -> None:
        for mamba in self._mambas:
            if not (whole_only and position % mamba.block_size):
                mamba.cache_resume_point(request, position)

    def _cache_attention(self, request: Request, position: int) -> None:
        """Windows are of no use where Mamba has no state."""
        block_hash = self._geometry.hash_at(request.block_hashes, position)
        group_ids = [mamba.kv_cache_group_id for mamba in self._mambas]
        if self._store.pool.get_cached_block(block_hash, group_ids) is not None:
            is_whole = position % self._geometry.page == 0
            for manager in self._windows if is_whole else self._attention:
                manager.cache_resume_point(request, position)
