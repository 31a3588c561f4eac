# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Spare blocks are evicted before any other cached ones."""

import random

import pytest

from vllm.v1.core import kv_cache_utils

pytestmark = pytest.mark.cpu_test


@pytest.mark.parametrize("seed", range(5))
def test_free_queue_orders_uncached_spare_deprioritized_and_cached_blocks(seed):
    rng = random.Random(seed)
    blocks = [kv_cache_utils.KVCacheBlock(i) for i in range(12)]
    queue = kv_cache_utils.FreeKVCacheBlockQueue(blocks)
    tiers: list[list] = [blocks[:], [], [], []]
    uncached, spare, middle, cached = tiers
    for _ in range(2000):
        free = [block for tier in tiers for block in tier]
        assert queue.get_all_free_blocks() == free
        taken = rng.sample(free, 1)
        if rng.random() < 0.7:
            queue.remove(taken[0])
        elif rng.random() < 0.3:
            taken = [queue.popleft()]
        else:
            taken = queue.popleft_n(rng.randint(1, 4))
        for tier in tiers:
            tier[:] = [block for block in tier if block not in taken]
        tier = rng.choice(tiers)
        if tier is uncached:
            queue.prepend_n(taken)
            uncached[:0] = taken
            continue
        if tier is cached:
            queue.append_n(taken)
        else:
            queue.insert_before_cached(taken, is_spare=tier is spare)
        tier += taken
