# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The adaptive resume policy, applied to the CPU tier.

The tier outlives the GPU's memory of a conversation, so it keeps a history and
accounts of its own. The rules are those of `vllm.v1.core.retention`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import (
    RequestOffloadState,
    SchedulerOffloadConfig,
)
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_coordinator import replay_boundaries
from vllm.v1.core.kv_cache_utils import SPARE, BlockClaim, KVCacheBlock
from vllm.v1.core.retention.adaptive import PROMPT_SLACK
from vllm.v1.core.retention.history import History
from vllm.v1.core.retention.points import Claims, Kind, Point, Turn
from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager
from vllm.v1.kv_offload.base import LookupResult, OffloadKey
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager
from vllm.v1.kv_offload.shared_points import keep_shared


@dataclass(slots=True)
class _Chunk:
    block_id: OffloadKey
    claim: BlockClaim | None = None
    ref_cnt: int = 0


class _Chunks(dict[OffloadKey, _Chunk]):
    """The claimed chunks of the tier, in the shape of a `BlockPool`."""

    def __init__(self, manager: CPUOffloadingManager) -> None:
        self.manager = manager
        self.blocks = self
        self.num_gpu_blocks = manager.num_chunks
        self.num_evictions = 0

    def __missing__(self, key: OffloadKey) -> _Chunk:
        return _Chunk(key)

    def requeue_blocks(self, chunks: Iterable[_Chunk]) -> None:
        # The manager itself renews what a request stores or loads.
        self.manager.demote(c.block_id for c in chunks if c.claim and c.claim.is_spare)


@dataclass(slots=True)
class _Progress:
    hit: int
    predecessor: Turn | None = None
    # Those that it has loaded or stored, once its points have claimed theirs.
    chunks: list[_Chunk] | None = None


class TierRetention:
    """Gives the tier a request's resume points, and says which chunks go first."""

    def __init__(
        self,
        config: SchedulerOffloadConfig,
        manager: CPUOffloadingManager,
        share: float,
    ) -> None:
        self.config = config
        self.manager = manager
        self.share = int(share * manager.num_chunks)
        groups = config.kv_group_configs
        windows = [g for g in groups if issubclass(g.manager_cls, SlidingWindowManager)]
        # Some Mamba layouts have a tip with no `prefix_match_unit`.
        self.is_tip_extra = bool(windows) or config.tokens_per_hash < math.gcd(
            *(g.tokens_per_block for g in groups)
        )
        # A window whose blocks don't divide the alignment is stored whole.
        self.is_sparse = config.retention_interval == 0 and all(
            config.alignment_tokens and not config.alignment_tokens % g.tokens_per_block
            for g in windows
        )
        self.reset()

    def reset(self) -> None:
        self.chunks = _Chunks(self.manager)
        self.claims = Claims(cast(BlockPool, self.chunks), self.share, self.is_sparse)
        self.history = History(self.claims)
        self._running: dict[str, _Progress] = {}

    def _pays(self, kind: Kind) -> bool:
        return kind >= Kind.PROMPT or self.history.ledger.extras_pay(
            self.claims.num_extra_blocks, is_branch=kind == Kind.BRANCH
        )

    def _slack(self, length: int) -> int:
        return self.config.stored_hit(length - PROMPT_SLACK)

    def on_evicted(self, keys: Iterable[OffloadKey]) -> None:
        for key in keys:
            chunk = self.chunks.pop(key, None)
            if not (chunk and chunk.claim and chunk.claim.is_spare):
                self.chunks.num_evictions += 1

    def on_admit(self, status: RequestOffloadState) -> None:
        """Book the request's hit, and find the turn that it continues."""
        request, hit = status.req, status.req.num_computed_tokens
        if request.resumable or request.request_id in self._running:
            return
        end = request.get_max_cache_hit_length() // self.config.tokens_per_hash
        hashes = request.block_hashes[:end]
        self.history.book(hashes, hit)
        point, turn = next(self.history.find(hashes), (None, None))
        # Another connector's hit can end past the last hash.
        progress = _Progress(min(hit, len(hashes) * self.config.tokens_per_hash))
        self._running[request.request_id] = progress
        length = request.num_prompt_tokens
        is_stored = (cap := status.max_offload_tokens) is None or cap >= length
        if is_stored and point and turn and point.position >= self._slack(turn.length):
            progress.predecessor = None if turn.is_continued else turn
            turn.is_continued = True
        # The GPU planned these before it knew of a load.
        slack = self._slack(length)
        status.resume_points = [
            p
            for p in request.resume_points
            if p > hit and self._pays(Kind.SLACK if p >= slack else Kind.BRANCH)
        ]

    def on_stored(self, status: RequestOffloadState, num_new_tokens: int) -> None:
        """Claim a request's chunks in the step that ends its prompt."""
        request = status.req
        progress = self._running.get(request.request_id)
        end = request.num_computed_tokens + num_new_tokens
        if progress and progress.chunks is None and end >= request.num_prompt_tokens:
            self._claim(status, progress)
            if progress.predecessor:
                self.history.supersede(progress.predecessor, request.num_prompt_tokens)

    def on_finished(self, status: RequestOffloadState) -> None:
        """The manager has just renewed the request's chunks, spare ones too."""
        if progress := self._running.pop(status.req.request_id, None):
            if progress.chunks is None:
                self._claim(status, progress)
            self.chunks.requeue_blocks(progress.chunks or ())

    def _claim(self, status: RequestOffloadState, progress: _Progress) -> None:
        config, request = self.config, status.req
        length, hit = request.num_prompt_tokens, config.stored_hit(progress.hit)
        progress.chunks = list(self._chunks_of(status, hit, length))
        shared = max(hit, request.shared_prefix_boundary)
        resend, extension = replay_boundaries(length, config.num_hash_lookahead_tokens)
        junction, prompt = map(config.complete_chunk_hit, (shared, resend))
        # A backend may export the tip's state in place of the PROMPT's.
        is_tip_extra = self.is_tip_extra and all(
            self._has(status, status.register_boundary_key(g.group_idx, prompt))
            for g in config.kv_group_configs
            if prompt and g.requires_cow_source
        )
        # Position -> kind, and where the shortest request that resumes there ends.
        # Where two meet, the later counts.
        wanted = {config.stored_hit(p): (Kind.BRANCH, p) for p in status.resume_points}
        wanted[self._slack(length)] = Kind.SLACK, self._slack(length)
        tip = config.stored_hit(resend)
        wanted[tip] = Kind.TIP if is_tip_extra else Kind.PROMPT, tip
        wanted[config.complete_chunk_hit(extension)] = Kind.PROMPT, extension
        wanted[prompt] = Kind.PROMPT, resend
        # The end of the turn before is no junction: that turn has it.
        before = progress.predecessor
        is_own = before and junction >= config.complete_chunk_hit(
            self._slack(before.length)
        )
        is_inherited = is_own and junction < prompt
        if is_inherited or not is_own:
            wanted[junction] = Kind.PROMPT if is_inherited else Kind.JUNCTION, shared

        turn = Turn(length)
        # Where windows of one kind overlap, the later takes the chunks.
        for position in sorted(wanted, key=lambda p: (-wanted[p][0], p)):
            kind, end = wanted[position]
            if not 0 < position <= status.num_offloadable_tokens(position):
                continue
            point = Point(kind, position, position, self.history.time)
            if kind < Kind.PROMPT:
                point.base = max(p for p in (0, junction, prompt) if p <= position)
                point.is_spare = not self._pays(kind)
            chunks = list(self._chunks_of(status, position, end + 1))
            blocks = cast(list[KVCacheBlock], chunks)
            keep_shared(self.claims, point, blocks, turn, progress.predecessor)
            self.claims.take(point, blocks)
            progress.chunks += chunks
            owner = None if kind in (Kind.JUNCTION, Kind.BRANCH) else turn
            if is_inherited and position == junction:
                owner = progress.predecessor
            if owner:
                owner.points.append(point)
            block_hash = request.block_hashes[position // config.tokens_per_hash - 1]
            self.history.add(block_hash, point, owner)

    def _has(self, status: RequestOffloadState, key: OffloadKey) -> bool:
        return self.manager.lookup(key, status.make_req_context()) is not LookupResult.MISS

    def _chunks_of(
        self, status: RequestOffloadState, hit: int, num_tokens: int
    ) -> Iterator[_Chunk]:
        """The stored chunks of a hit, but for those that every longer hit needs."""
        for group, state in zip(self.config.kv_group_configs, status.group_states):
            chunks: list[_Chunk] = []
            if issubclass(group.manager_cls, (MambaManager, SlidingWindowManager)):
                first = group.needed_chunks(hit, num_tokens).start
                keys = state.offload_keys[first : hit // group.tokens_per_chunk]
                chunks += map(_Chunk, keys)
            if hit % group.tokens_per_chunk:
                # No retention interval keeps a partial chunk.
                key = status.register_boundary_key(group.group_idx, hit)
                chunks.append(_Chunk(key, SPARE))
            for chunk in chunks:
                if self._has(status, chunk.block_id):
                    yield self.chunks.setdefault(chunk.block_id, chunk)
