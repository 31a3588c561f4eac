# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the core offers a `RetentionPolicy`."""

import pytest
import torch

from tests.v1.core.test_prefix_caching import make_kv_cache_manager, make_request
from tests.v1.core.utils import new_kv_cache_group
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

pytestmark = pytest.mark.cpu_test


@pytest.mark.parametrize("is_claimed, hit", [(False, 0), (True, 16)])
def test_a_point_outlasts_spare_blocks_only_once_it_is_claimed(is_claimed, hit):
    kv_cache_utils.init_none_hash(sha256)
    spec = AttentionSpec(block_size=8, num_kv_heads=1, head_size=1, dtype=torch.float32)
    window = SlidingWindowManager.layer_config(spec, sliding_window=8)
    groups = [new_kv_cache_group(["full"], spec), new_kv_cache_group(["swa"], window)]
    config = KVCacheConfig(32, [], groups, prefix_cache_retention_interval=0)
    manager = make_kv_cache_manager(config, max_model_len=64, hash_block_size=8)
    request = make_request("first", list(range(49)), 8, sha256)
    manager.allocate_slots(request, 49)

    swa = manager.coordinator.single_type_managers[1]
    point = swa.cache_resume_blocks(request, 16, [1])
    manager.free(request)
    fork = make_request("fork", [*range(16), 0], 8, sha256)
    assert manager.get_num_cached_tokens(fork) == 16

    pool = manager.block_pool
    if is_claimed:
        point[0].claim = kv_cache_utils.BlockClaim()
        pool.requeue_blocks(point)
    pool.get_new_blocks(pool.get_num_free_blocks() - 7 - is_claimed)
    assert manager.get_num_cached_tokens(fork) == hit
    assert pool.num_evictions == 0
