# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""With Mamba blocks of one unit, a reply is reused to its last unit."""

import pytest
import torch

from tests.v1.core.test_prefix_caching import make_request
from tests.v1.core.utils import create_scheduler
from tests.v1.worker.test_gpu_warmup_blocks import _make_runner
from vllm.config import KVTransferConfig
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.core.mamba_unit_blocks import lower_mamba_blocks
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    MambaSpec,
)
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.warmup import (
    run_context_prefill_warmup,
    run_mixed_prefill_decode_warmup,
)

pytestmark = pytest.mark.cpu_test

PAGE, UNIT = 128, 16
REPLY_TOKEN = 7


def make_config(**cache_settings):
    config = create_scheduler(
        enable_prefix_caching=True, block_size=PAGE, skip_tokenizer_init=True
    ).vllm_config
    settings = {"prefix_match_unit": UNIT, "prefix_cache_retention_interval": 0}
    vars(config.cache_config).update(settings | cache_settings)
    return config


def make_groups(**mamba_params):
    full = FullAttentionManager.layer_config(
        AttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=1, dtype=torch.float32)
    )
    mamba = MambaManager.layer_config(
        MambaSpec(block_size=PAGE, shapes=((1,),), dtypes=(torch.float32,)),
        enable_prefix_caching=True,
        **mamba_params,
    )
    layers = {"full": full, "mamba": mamba}
    return [KVCacheGroup.from_layers({name: layers[name]}) for name in layers]


def make_scheduler(num_speculative_blocks=0, **cache_settings):
    init_none_hash(sha256)
    config = make_config(**cache_settings)
    groups = make_groups(num_speculative_blocks=num_speculative_blocks)
    kv_cache_config = KVCacheConfig(
        100,
        [],
        lower_mamba_blocks(config, groups) or groups,
        prefix_cache_retention_interval=0,
    )
    kv_cache_config.cache_hit_alignment_tokens = UNIT
    return Scheduler(
        vllm_config=config,
        kv_cache_config=kv_cache_config,
        block_size=PAGE,
        hash_block_size=UNIT,
        structured_output_manager=StructuredOutputManager(config),
    )


def add(scheduler, prompt, max_tokens):
    request = make_request(str(prompt[0]), prompt, UNIT, sha256)
    request.max_tokens = max_tokens
    scheduler.add_request(request)
    return request


def step(scheduler):
    output = scheduler.schedule()
    names = list(output.num_scheduled_tokens)
    sampled = [
        [] if scheduler.requests[name].is_prefill_chunk else [REPLY_TOKEN]
        for name in names
    ]
    scheduler.update_from_output(
        output, ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
    )


def drain(scheduler):
    while scheduler.requests:
        step(scheduler)


def hit_after(scheduler, tokens):
    request = make_request("next", [*tokens, *[9] * PAGE], UNIT, sha256)
    return scheduler.kv_cache_manager.get_computed_blocks(request)[1]


@pytest.mark.parametrize("reply_length", [21, 22, 36, 85, 86, 300])
def test_reply_is_reused_to_its_last_unit(reply_length):
    scheduler = make_scheduler()
    request = add(scheduler, list(range(100, 400)), reply_length)
    drain(scheduler)

    computed = request.num_tokens - 1
    assert hit_after(scheduler, request.all_token_ids) == computed // UNIT * UNIT


def test_changed_endings_hit_as_with_blocks_of_a_page():
    hits = []
    for requested in (None, PAGE):
        scheduler = make_scheduler(requested_mamba_block_size=requested)
        request = add(scheduler, list(range(100, 400)), 300)
        drain(scheduler)
        tokens = request.all_token_ids
        hits.append([hit_after(scheduler, tokens[:end]) for end in (280, 590)])

    assert hits == [[256, 512], [256, 512]]


def test_reply_whose_load_never_ran_is_not_cached():
    """A preempted request is to load its reply back, and is aborted instead."""
    scheduler = make_scheduler()
    manager = scheduler.kv_cache_manager
    request = make_request("aborted", list(range(100, 140)), UNIT, sha256)
    request.append_output_token_ids([REPLY_TOKEN] * 60)
    manager.allocate_slots(
        request, 0, num_external_computed_tokens=96, delay_cache_blocks=True
    )
    request.num_computed_tokens = 96
    manager.free(request)

    assert not any(block.block_hash for block in manager.block_pool.blocks)


def test_long_reply_leaves_two_states():
    scheduler = make_scheduler()
    add(scheduler, list(range(100, 400)), 600)
    drain(scheduler)

    blocks = scheduler.kv_cache_manager.block_pool.blocks
    positions = {block.block_hash_num_tokens for block in blocks} - {None}
    assert positions == {288, *range(PAGE, 900, PAGE)}


@pytest.mark.parametrize(("num_speculative_blocks", "num_free"), [(0, 0), (1, 2)])
def test_full_pool_preempts_nobody_to_move_a_state(num_speculative_blocks, num_free):
    """All eight requests cross each unit in the same step."""
    scheduler = make_scheduler(num_speculative_blocks)
    requests = [add(scheduler, [token] * (PAGE + 10), 100) for token in range(8)]
    for _ in range(4):
        step(scheduler)
    pool = scheduler.kv_cache_manager.block_pool
    pool.get_new_blocks(pool.get_num_free_blocks() - num_free)
    drain(scheduler)

    assert not any(request.num_preemptions for request in requests)


@pytest.mark.parametrize(
    ("cache_settings", "mamba_params"),
    [
        ({"prefix_match_unit": None}, {}),
        ({"prefix_match_unit": 48}, {}),
        ({"requested_mamba_block_size": PAGE}, {}),
        ({"prefix_cache_retention_interval": None}, {}),
        ({"use_replayssm": True}, {}),
        ({}, {"prefill_checkpoint_alignment": 64}),
        ({}, {"prefill_chunk_alignment": 64}),
    ],
)
def test_block_stays_where_the_unit_is_unsafe(cache_settings, mamba_params):
    config, groups = make_config(**cache_settings), make_groups(**mamba_params)
    assert lower_mamba_blocks(config, groups) is None


def test_block_stays_beside_a_connector_that_does_not_opt_in():
    config = make_config()
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="ExampleConnector", kv_role="kv_both"
    )
    assert lower_mamba_blocks(config, make_groups()) is None


def test_long_warmup_steps_fit_the_pool(monkeypatch):
    """They size the memory reserve, and are skipped if their blocks do not fit."""
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    groups = lower_mamba_blocks(make_config(), make_groups())
    runner = _make_runner(groups, num_lookahead_tokens=0, num_spec_steps=0)
    runner.kv_cache_config.num_blocks = 20
    outputs: list = []
    steps = runner, outputs.append, lambda _: None

    assert run_context_prefill_warmup(*steps, num_context_tokens=1000)
    assert run_mixed_prefill_decode_warmup(*steps, num_tokens=1000)
    _, states = outputs[0].scheduled_new_reqs[0].block_ids
    assert len(states) == 63 and all(states[-2:])
