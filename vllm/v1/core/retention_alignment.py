# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Block sizes for `--align-block-size-to-retention`."""

import math

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.math_utils import round_down, round_up
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size
from vllm.v1.kv_cache_interface import KVCacheGroup

logger = init_logger(__name__)


def _nearest_multiple(value: int, step: int) -> int:
    return max(round_down(value + step // 2, step), step)


def get_retention_aligned_block_size(
    vllm_config: VllmConfig, min_block_size: int, alignment: int
) -> int:
    """The smallest multiple of `alignment`, from `min_block_size` on, whose
    span across the DCP ranks divides a step's token budget."""
    budget = vllm_config.scheduler_config.max_num_batched_tokens
    dcp = vllm_config.parallel_config.decode_context_parallel_size
    min_block_size = round_up(min_block_size, alignment)
    max_block_size = budget // dcp
    if vllm_config.cache_config.user_specified_block_size:
        alignment = max_block_size = vllm_config.cache_config.block_size
        if max_block_size < min_block_size:
            raise ValueError(
                f"--block-size {max_block_size} does not hold the Mamba state in "
                f"whole kernel blocks; {min_block_size} does. Unset it to let "
                "--align-block-size-to-retention choose."
            )
        min_block_size = max_block_size

    for block_size in range(min_block_size, max_block_size + 1, alignment):
        if budget % (block_size * dcp) == 0:
            logger.info(
                "Block size %d divides max_num_batched_tokens (%d) at DCP size %d. "
                "Compared with block size %d, it pads each Mamba page by %.2f%%.",
                block_size,
                budget,
                dcp,
                min_block_size,
                100 * (block_size / min_block_size - 1),
            )
            return block_size

    nearest = max(_nearest_multiple(budget, alignment * dcp), min_block_size * dcp)
    raise ValueError(
        f"--align-block-size-to-retention needs max_num_batched_tokens ({budget}) "
        f"to be a multiple of the DCP size ({dcp}) times a block size, which must be "
        f"a multiple of {alignment} and at least {min_block_size}. The nearest "
        f"value that works is {nearest}."
    )


def check_retention_alignment(
    vllm_config: VllmConfig, groups: list[KVCacheGroup]
) -> None:
    """Check again after grouping, which can enlarge blocks (e.g. a drafter's)."""
    if not vllm_config.model_config.is_hybrid:
        logger.warning_once(
            "--align-block-size-to-retention only affects hybrid Mamba models."
        )
        return
    if not vllm_config.cache_config.enable_prefix_caching:
        return
    budget = vllm_config.scheduler_config.max_num_batched_tokens
    dcp = vllm_config.parallel_config.decode_context_parallel_size
    spans = {resolve_dcp_kv_block_size(g, dcp): g.layer_names[0] for g in groups}
    scheduler_block_size = math.lcm(*spans)
    if budget % scheduler_block_size:
        raise ValueError(
            f"max_num_batched_tokens ({budget}) is not a multiple of the scheduler "
            f"block ({scheduler_block_size}) after grouping, where blocks span these "
            f"numbers of tokens: {spans}. The nearest value that works with these "
            f"blocks is {_nearest_multiple(budget, scheduler_block_size)}."
        )
