# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import pytest
import torch

from vllm.v1.core.layout_summary import describe_layout
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

from .utils import create_scheduler, new_kv_cache_group

pytestmark = pytest.mark.cpu_test


def test_layout_names_each_kind_of_group_once():
    spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=1, dtype=torch.half)
    window = SlidingWindowManager.config(sliding_window=64)
    groups = [new_kv_cache_group([name], spec, window) for name in "ab"]
    config = KVCacheConfig(100, [], [new_kv_cache_group(["full"], spec), *groups])

    assert describe_layout(create_scheduler().vllm_config, config).startswith(
        "full block=16 count=1; swa block=16 window=64 count=2; "
        "blocks=100 block_bytes=64 retention=dense "
    )
