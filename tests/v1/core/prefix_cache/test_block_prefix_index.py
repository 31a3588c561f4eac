# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The index of blocks by their first unit costs nothing that grows."""

import gc
from unittest.mock import Mock

import pytest
import torch

from tests.v1.core.test_prefix_caching import make_kv_cache_manager, make_request
from tests.v1.core.utils import new_kv_cache_group
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

pytestmark = pytest.mark.cpu_test


@pytest.fixture
def manager():
    """Has cached 100 blocks of 32 tokens in each group."""
    init_none_hash(sha256)
    spec = AttentionSpec(block_size=32, num_kv_heads=1, head_size=1, dtype=torch.half)
    window = SlidingWindowManager.config(sliding_window=32)
    groups = [
        new_kv_cache_group(["full"], spec),
        new_kv_cache_group(["swa"], spec, window),
    ]
    config = KVCacheConfig(256, [], groups, cache_hit_alignment_tokens=2)
    manager = make_kv_cache_manager(config, max_model_len=4096, hash_block_size=2)
    request = make_request("first", list(range(3200)), 2, sha256)
    manager.allocate_slots(request, 3200)
    return manager, request


def test_a_miss_probes_blocks_and_not_units(manager, monkeypatch):
    manager, request = manager
    manager.evict_blocks(set(manager.get_block_ids("first")[1]))
    probe = Mock(wraps=manager.block_pool.get_cached_block)
    monkeypatch.setattr(manager.block_pool, "get_cached_block", probe)
    assert manager.get_num_cached_tokens(request) == 0
    assert probe.call_count <= 2 * 100


def test_the_collector_visits_no_entry_and_a_reset_leaves_none(manager):
    manager, request = manager
    manager.free(request)
    manager.new_step_starts()
    index = manager.block_pool.prefix_index
    assert list(index.iter_units(request.block_hashes, 2, 0)) == [1, 0]
    assert not any(gc.is_tracked(x) and len(x) > 2 for x in vars(index).values())
    assert manager.reset_prefix_cache()
    assert not index._latest and not any(index._unit_hashes)
