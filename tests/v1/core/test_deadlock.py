# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Requests that each fit the pool alone all finish."""

from collections import deque

import pytest
import torch

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import RequestStatus

from .utils import create_requests, create_scheduler, mock_kv

pytestmark = pytest.mark.cpu_test


def create_mamba_scheduler(**kwargs):
    spec = MambaSpec(block_size=16, shapes=((1, 1),), dtypes=(torch.float32,))
    return create_scheduler(
        enable_prefix_caching=True,
        mamba_layer_config=MambaManager.layer_config(spec, enable_prefix_caching=True),
        **kwargs,
    )


def create_window_scheduler(**kwargs):
    spec = AttentionSpec(
        block_size=16, num_kv_heads=1, head_size=1, dtype=torch.float32
    )
    layer = SlidingWindowManager.layer_config(spec, sliding_window=32)
    return create_scheduler(kv_cache_layer_config=layer, **kwargs)


def run(scheduler, num_steps, lag=0, connector_output=None):
    """Each step's output arrives `lag` steps late."""
    in_flight: deque = deque()
    for _ in range(num_steps):
        output = scheduler.schedule()
        names = list(output.num_scheduled_tokens)
        result = ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=[
                [] if scheduler.requests[name].is_prefill_chunk else [0]
                for name in names
            ],
            kv_connector_output=connector_output,
        )
        in_flight.append((output, result))
        if len(in_flight) > lag:
            scheduler.update_from_output(*in_flight.popleft())


def feed(scheduler, name, num_tokens):
    """Open a streaming session, or send it more input."""
    (request,) = create_requests(1, num_tokens, max_tokens=1, req_ids=[name])
    request.resumable = True
    scheduler.add_request(request)
    return scheduler.requests[name]


def test_partial_hit_without_room_for_its_copy_falls_back_to_whole_blocks():
    base = create_mamba_scheduler(num_blocks=6)
    scheduler = type(base)(
        base.vllm_config, base.kv_cache_config, base.structured_output_manager, 16, 4
    )
    cold, warm = create_requests(2, 41, max_tokens=1, same_prompt=True, block_size=4)
    manager = scheduler.kv_cache_manager
    for num_tokens in (32, 8):
        manager.allocate_slots(cold, num_tokens)
        cold.num_computed_tokens += num_tokens
    manager.free(cold)
    assert manager.get_num_cached_tokens(warm) == 40

    scheduler.add_request(warm)
    [admitted] = (r for _ in range(2) for r in scheduler.schedule().scheduled_new_reqs)
    assert admitted.num_computed_tokens == 32


def test_lone_request_waits_for_its_steps_in_flight():
    """The pool has the null block, eight of attention and two Mamba states."""
    scheduler = create_mamba_scheduler(
        async_scheduling=True,
        max_num_batched_tokens=32,
        max_model_len=128,
        num_blocks=11,
    )
    (request,) = create_requests(1, 126, max_tokens=1)
    scheduler.add_request(request)
    run(scheduler, 20, lag=1)
    assert request.is_finished() and not request.num_preemptions


def test_failed_load_lets_a_finished_one_pass():
    """A load holds two blocks of the twelve, and a prefill needs eleven."""
    scheduler = create_window_scheduler(
        use_kv_connector=mock_kv(matched_tokens=192, is_async=True),
        max_num_batched_tokens=128,
        max_model_len=256,
        num_blocks=13,
    )
    scheduler.recompute_kv_load_failures = True
    failed, loaded = create_requests(2, 200, max_tokens=1)
    scheduler.add_request(failed)
    scheduler.add_request(loaded)
    failure = KVConnectorOutput(finished_recving={"0"}, failed_recving={"0"})
    run(scheduler, 1, connector_output=failure)
    run(scheduler, 5)
    assert loaded.status == RequestStatus.WAITING_FOR_REMOTE_KVS

    run(scheduler, 1, connector_output=KVConnectorOutput(finished_recving={"1"}))
    run(scheduler, 10)
    assert failed.is_finished() and loaded.is_finished()
    assert not loaded.num_preemptions


def test_session_gives_way_to_another_when_neither_can_grow():
    scheduler = create_scheduler(num_blocks=6)
    short, long = feed(scheduler, "short", 32), feed(scheduler, "long", 48)
    run(scheduler, 1)
    feed(scheduler, "short", 8)
    feed(scheduler, "long", 8)
    run(scheduler, 3)
    assert long.num_computed_tokens == 56 and not long.num_preemptions

    scheduler.finish_requests("long", RequestStatus.FINISHED_ABORTED)
    run(scheduler, 1)
    assert short.num_computed_tokens == 40


def test_session_gives_way_once_it_has_paused_for_long():
    scheduler = create_scheduler(num_blocks=5)
    session = feed(scheduler, "session", 48)
    run(scheduler, 1)
    (request,) = create_requests(1, 48, max_tokens=1)
    scheduler.add_request(request)
    run(scheduler, 50)
    assert session.num_computed_tokens == 48

    run(scheduler, 60)
    assert request.is_finished()
    for state in (PauseState.PAUSED_NEW, PauseState.UNPAUSED):
        scheduler.set_pause_state(state)
        assert scheduler.get_num_unfinished_requests() == 0

    feed(scheduler, "session", 8)
    assert scheduler.schedule().num_scheduled_tokens == {"session": 56}
