# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A pool that start-up accepts finishes its longest prompt."""

import pytest

from .test_deadlock import create_mamba_scheduler, create_window_scheduler, run
from .utils import create_requests, create_scheduler

pytestmark = pytest.mark.cpu_test


def test_lone_request_shortens_a_chunk_that_it_has_no_room_for():
    """Start-up asks for a window and a chunk, and a drafter looks further ahead."""
    scheduler = create_window_scheduler(
        max_num_batched_tokens=33, max_model_len=1024, num_blocks=6
    )
    scheduler.num_lookahead_tokens = 3
    (request,) = create_requests(1, 1000, max_tokens=1)
    scheduler.add_request(request)
    run(scheduler, 100)
    assert request.is_finished()


def test_lone_request_gives_up_a_state_that_it_has_no_room_to_copy():
    """The state at 28 lies inside the block that the last chunk writes."""
    base = create_mamba_scheduler(num_blocks=6)
    scheduler = type(base)(
        base.vllm_config, base.kv_cache_config, base.structured_output_manager, 16, 4
    )
    (request,) = create_requests(1, 31, block_size=4)
    scheduler.add_request(request)
    run(scheduler, 2)
    assert request.num_computed_tokens == 28
    scheduler.kv_cache_manager.remove_skipped_blocks("0", 28)
    pool = scheduler.kv_cache_manager.block_pool
    pool.get_new_blocks(pool.get_num_free_blocks())

    assert scheduler.schedule().num_scheduled_tokens == {"0": 3}
    assert scheduler.kv_cache_manager.get_num_cached_tokens(request) < 28


def test_lone_request_gives_up_the_state_that_it_holds_for_a_next_turn():
    """The pool has the null block, two of attention and two Mamba states. The state
    at 32 is still held when the reply passes 48."""
    base = create_mamba_scheduler(num_blocks=5, prefix_cache_retention_interval=0)
    wider = create_scheduler(block_size=32)
    base.kv_cache_config.kv_cache_groups[0] = wider.kv_cache_config.kv_cache_groups[0]
    scheduler = type(base)(
        base.vllm_config, base.kv_cache_config, base.structured_output_manager, 32, 16
    )
    (request,) = create_requests(1, 8, max_tokens=50)
    request.num_preemptions = 1
    scheduler.add_request(request)
    run(scheduler, 50)
    assert request.is_finished() and request.num_preemptions == 1
