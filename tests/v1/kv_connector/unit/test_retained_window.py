# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
from dataclasses import replace

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.scheduler import (
    NixlConnectorScheduler,
)
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

from .utils import create_vllm_config, make_kv_cache_config


def test_transfer_covers_the_tokens_retained_below_the_window():
    kv_cache_config = make_kv_cache_config(block_size=16, swa_enabled=True, sw_size=32)
    groups = kv_cache_config.kv_cache_groups
    window = SlidingWindowManager.config(sliding_window=32, extra_retained_tokens=3)
    groups[1] = replace(groups[1], manager_config=window)
    vllm_config = create_vllm_config(disable_hybrid_kv_cache_manager=False)
    scheduler = NixlConnectorScheduler(vllm_config, "engine", kv_cache_config)

    # For a prompt of 97 tokens, the decoder allocates from token 63 on.
    table = [1, 2, 3, 4, 5, 6, 7]
    _, sent = scheduler.get_exchange_clipped_blocks((table, table))
    assert sent == [4, 5, 6, 7]
