# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A Mamba state is exported where every group can resume."""

import pytest
import torch

from tests.v1.core.test_prefix_caching import make_kv_cache_manager, make_request
from tests.v1.core.utils import new_kv_cache_group
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MambaSpec

pytestmark = pytest.mark.cpu_test


@pytest.mark.parametrize("retention_interval", [None, 0])
def test_a_resend_hits_beside_a_window_with_larger_blocks(retention_interval):
    init_none_hash(sha256)
    page = dict(num_kv_heads=1, head_size=1, dtype=torch.float32)
    mamba = MambaManager.layer_config(
        MambaSpec(block_size=8, shapes=((1,),), dtypes=(torch.float32,)),
        enable_prefix_caching=True,
        num_prefill_checkpoint_blocks=1,
        prefill_checkpoint_alignment=1,
    )
    window = SlidingWindowManager.layer_config(
        AttentionSpec(block_size=16, **page), sliding_window=16
    )
    groups = [
        new_kv_cache_group(["full"], AttentionSpec(block_size=8, **page)),
        new_kv_cache_group(["mamba"], mamba),
        new_kv_cache_group(["swa"], window),
    ]
    config = KVCacheConfig(
        64, [], groups, prefix_cache_retention_interval=retention_interval
    )
    manager = make_kv_cache_manager(config, max_model_len=64, hash_block_size=8)
    manager.allocate_slots(make_request("first", list(range(62)), 8, sha256), 62)
    manager.new_step_starts()

    resend = make_request("resend", list(range(62)), 8, sha256)
    assert manager.get_computed_blocks(resend)[1] == 48
