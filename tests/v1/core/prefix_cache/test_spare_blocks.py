# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Releasing and renewing cached blocks, whether they are free or held."""

import pytest

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHash, make_block_hash_with_group_id

pytestmark = pytest.mark.cpu_test


@pytest.fixture
def pool():
    """Blocks 1 to 4 are held, and all but the last are cached."""
    pool = BlockPool(5, enable_caching=True, hash_block_size=16)
    for block in pool.get_new_blocks(4)[:3]:
        key = make_block_hash_with_group_id(BlockHash(bytes([block.block_id])), 0)
        pool._insert_block_hash(key, block, num_tokens=16)
    return pool


def eviction_order(pool):
    return [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]


@pytest.mark.parametrize("is_held", [False, True])
def test_a_released_block_goes_after_the_uncached_and_before_the_lru(pool, is_held):
    if is_held:
        pool.release_blocks([pool.blocks[3]])
    pool.free_blocks(pool.blocks[1:])
    if not is_held:
        pool.release_blocks([pool.blocks[3]])
    assert eviction_order(pool) == [4, 3, 1, 2]


def test_a_renewed_block_goes_last_even_if_it_was_released(pool):
    pool.release_blocks(pool.blocks[1:3])
    pool.renew_blocks([pool.blocks[2]])
    pool.free_blocks(pool.blocks[1:])
    assert eviction_order(pool) == [4, 1, 2, 3]
    pool.renew_blocks([pool.blocks[1]])
    assert eviction_order(pool) == [4, 2, 3, 1]


def test_a_release_follows_the_keys_and_not_the_block(pool):
    source, copy = pool.blocks[1], pool.blocks[4]
    pool.release_blocks([source])
    pool.move_block_hashes(source, copy)
    assert (source.is_spare, copy.is_spare) == (False, True)
