# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
from dataclasses import replace

import pytest

from tests.v1.core.test_prefix_caching import make_kv_cache_manager
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

from .utils import create_request, make_kv_cache_config

READ_BACK = {"do_remote_decode": True, "remote_block_ids": [[1], [2]]}


@pytest.mark.parametrize(
    ("params", "first_block"),
    [
        ({"do_remote_prefill": True}, 4),
        (READ_BACK, 4),
        # These load from another connector, as after a preemption.
        (None, 3),
        ({"do_remote_prefill": False, "remote_block_ids": [[1], [2]]}, 3),
        ({**READ_BACK, "_remote_blocks_processed": True}, 3),
    ],
)
def test_decoder_holds_only_the_window_that_is_sent(params, first_block):
    config = make_kv_cache_config(block_size=16, swa_enabled=True, sw_size=32)
    window = SlidingWindowManager.config(sliding_window=32, extra_retained_tokens=3)
    groups = config.kv_cache_groups
    groups[1] = replace(groups[1], manager_config=window)
    manager = make_kv_cache_manager(config, max_model_len=256, hash_block_size=16)
    request = create_request(num_tokens=97, block_size=16)
    request.kv_transfer_params = params

    # The last token's window starts at 65, and what is retained at 62.
    manager.allocate_slots(
        request, 0, num_external_computed_tokens=97, delay_cache_blocks=True
    )
    blocks = manager.get_blocks(request.request_id).blocks[1]
    held = [i for i, block in enumerate(blocks) if not block.is_null]
    assert held == list(range(first_block, 7))
