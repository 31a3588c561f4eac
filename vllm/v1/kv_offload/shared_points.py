# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Resume points in a tier, where one copy serves every request that has its key."""

from collections.abc import Iterable

from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.retention.points import Claims, Kind, Point, Turn


def keep_shared(
    claims: Claims, point: Point, blocks: Iterable[KVCacheBlock], *turns: Turn | None
) -> None:
    """Before a PROMPT takes its blocks, make a junction of those that a conversation
    other than that of `turns` needs. Neither's next turn can then give them up."""
    if point.kind != Kind.PROMPT:
        return
    own = [p for turn in turns if turn for p in turn.points]
    shared = [
        block
        for block in blocks
        if isinstance(claim := block.claim, Point)
        and claim.kind == Kind.PROMPT
        and not (claim.is_spare or claim in own)
    ]
    claims.take(Point(Kind.JUNCTION, point.position, point.base, point.time), shared)
