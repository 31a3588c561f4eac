# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Stats say what a hybrid model's hits gained, and why they fell short."""

import pytest
import torch

from tests.v1.core.test_prefix_caching import make_kv_cache_manager, make_request
from tests.v1.core.utils import new_kv_cache_group
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_group_id, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MambaSpec

pytestmark = pytest.mark.cpu_test


def _manager(kind, unit=8):
    init_none_hash(sha256)
    spec = AttentionSpec(block_size=8, num_kv_heads=1, head_size=1, dtype=torch.float32)
    layer = SlidingWindowManager.layer_config(spec, sliding_window=8)
    if kind == "mamba":
        state = MambaSpec(block_size=8, shapes=((1,),), dtypes=(torch.float32,))
        layer = MambaManager.layer_config(state, enable_prefix_caching=True)
    groups = [new_kv_cache_group(["full"], spec), new_kv_cache_group([kind], layer)]
    config = KVCacheConfig(64, [], groups, cache_hit_alignment_tokens=unit)
    return make_kv_cache_manager(
        config, max_model_len=64, hash_block_size=unit, collect_stats=True
    )


def _request(manager, name, length):
    unit = manager.block_pool.hash_block_size
    return make_request(name, list(range(length)), unit, sha256)


def _admit(manager, request):
    """Returns what the admission added to the stats."""
    blocks, hit, request.shared_prefix_boundary = manager.get_computed_blocks(request)
    assert manager.allocate_slots(request, request.num_tokens - hit, hit, blocks)
    manager.record_prefix_cache_stats(request, hit)
    manager.take_kv_cache_block_copies()
    stats = manager.make_prefix_cache_stats()
    return stats.partial_hits, stats.block_copies, stats.recomputed


@pytest.mark.parametrize(
    "kind, reason", [("mamba", "no_mamba_state"), ("swa", "no_window")]
)
def test_tokens_that_only_full_attention_had_are_counted_once(kind, reason):
    manager = _manager(kind)
    _admit(manager, _request(manager, "first", 32))
    request = _request(manager, "second", 33)
    # The second time is as after a preemption or a failed load.
    for expected in ({reason: 32}, {}):
        manager.new_step_starts()
        cached = [block for block in manager.block_pool.blocks if block.block_hash]
        manager.evict_blocks({b.block_id for b in cached if get_group_id(b.block_hash)})
        assert _admit(manager, request) == (0, 0, expected)
        manager.free(request)


def test_a_hit_inside_a_block_is_counted_with_its_copies():
    manager = _manager("swa", unit=2)
    _admit(manager, _request(manager, "first", 15))
    same_step = _admit(manager, _request(manager, "sibling", 15))
    assert same_step == (0, 0, {"waiting_for_copy": 6})

    manager.new_step_starts()
    assert _admit(manager, _request(manager, "resend", 15)) == (6, 2, {})
