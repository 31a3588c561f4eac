"""How many blocks each side's pool has, from bytes, from tokens or by default."""

import math

from kvpatch.advise.deployment import Shape
from kvpatch.advise.job import Job
from kvpatch.errors import Exit, KvpatchError

DEFAULT_BYTES = 20 << 30
DEFAULT_TOKENS = 1_000_000


def is_given(job: Job, shape: Shape) -> bool:
    return bool(job.memory or job.tokens or shape.blocks)


def blocks(job: Job, shape: Shape) -> int:
    """Stop where vLLM would not start with the pool that the user gave."""
    if not is_given(job, shape):
        if shape.block_bytes:
            return max(DEFAULT_BYTES // shape.block_bytes, shape.min_blocks)
        return max(round(DEFAULT_TOKENS / shape.tokens_per_block), shape.min_blocks)
    if job.memory:
        if not shape.block_bytes:
            raise KvpatchError(
                Exit.USAGE,
                "--kv-cache-memory needs block_bytes=N in the layout: add it, or give "
                "--kv-cache-tokens",
            )
        found = job.memory // shape.block_bytes
    elif job.tokens:
        found = math.ceil(job.tokens / shape.tokens_per_block - 1e-6)
    else:
        found = shape.blocks or 0
    # Stock counts the null block in, and starts with one block fewer.
    if found < shape.min_blocks - 1:
        raise KvpatchError(
            Exit.USAGE,
            f"one request of {shape.layout.max_model_len:,} tokens needs a pool of "
            f"{size(shape, shape.min_blocks)}: give a larger one, or a smaller "
            "--max-model-len after --",
        )
    return found


def size(shape: Shape, count: int) -> str:
    tokens = f"{int(count * shape.tokens_per_block):,} tokens"
    if not shape.block_bytes:
        return f"{count:,} blocks ({tokens})"
    gibibytes = count * shape.block_bytes / (1 << 30)
    return f"{count:,} blocks ({gibibytes:,.2f} GiB, {tokens})"
