"""Every pool that starts finishes its requests, alone or together."""

import itertools
import random
from dataclasses import replace

import pytest
from scenarios import random_layout, startable
from scenarios_settings import STORES_ON_PREEMPTION
from shadow_connector import Offer, OffloadConnector
from shadow_engine import STOP_TOKENS, ShadowEngine, reply, text
from shadow_transfers import TransferEngine

from kvpatch.sim import Group, Layout, Simulator, Stalled, min_blocks, traits
from kvpatch.sim.connectors import cpu_offload, multi, simple_offload

pytestmark = pytest.mark.patch("no-room-deadlock")

QWEN = Layout((Group("full", 832), *[Group("mamba", 832)] * 3), unit=64)
GEMMA = Layout((Group("full", 256), *[Group("swa", 256, 1024)] * 5))
MOCK = {"connector": OffloadConnector, "connector_settings": {}}


def smallest(layout):
    return Simulator(replace(layout, num_blocks=min_blocks(layout)))


def test_a_long_prompt_beside_three_mamba_groups():
    """vLLM issue 52520."""
    groups = Group("full", 1600), *[Group("mamba", 1600)] * 3
    layout = Layout(groups, 16, async_scheduling=True, max_model_len=262_144)
    simulator = smallest(layout)
    request = simulator.add(range(261_794), max_tokens=4)
    simulator.drain()
    assert request.num_output_tokens == 4


def stuck_prompt(seed):
    """Says which request did not finish alone: cold, resent, or decoding to the end."""
    rng = random.Random(seed)
    layout = startable(random_layout(rng))
    longest = rng.randint(40, 200)
    unit = rng.choice([layout.unit, layout.unit, None])
    simulator = smallest(replace(layout, unit=unit, max_model_len=longest + 1))
    for length in (longest, longest, longest - rng.randint(1, 30)):
        first = rng.choice([0, 1000])
        request = simulator.add(range(first, first + length), longest + 1 - length)
        try:
            simulator.drain()
        except Stalled:
            return f"seed {seed}: {length} tokens on {simulator.layout}"
        assert request.num_tokens == longest + 1
    return None


def test_the_longest_prompt_finishes_in_the_smallest_pool():
    stuck = [found for seed in range(300) if (found := stuck_prompt(seed))]
    assert not stuck, f"{len(stuck)} are stuck:\n" + "\n".join(stuck[:10])


@pytest.mark.parametrize("mamba_block_size", [None, 832])
@pytest.mark.parametrize("num_blocks", [45, 46, 47])
def test_two_prompts_come_back_from_the_cpu_together(num_blocks, mamba_block_size):
    layout = replace(QWEN, num_blocks=num_blocks, mamba_block_size=mamba_block_size)
    engine = Simulator(layout, **cpu_offload(400))
    prompts = range(15_500), range(1, 15_501)
    for prompt in prompts:
        engine.serve(prompt)
    assert engine.scheduler.reset_prefix_cache()
    requests = [engine.add(prompt, max_tokens=4) for prompt in prompts]
    engine.drain()
    assert [request.num_output_tokens for request in requests] == [4, 4]
    assert max(engine.hits[request.request_id] for request in requests) >= 14_976


@pytest.mark.parametrize("connect", [MOCK, multi(MOCK, MOCK)], ids=["one", "multi"])
def test_a_failed_load_lets_a_finished_one_pass(connect):
    """A release that can't recover a hybrid model's load has one group here."""
    groups = GEMMA.groups if traits.failed_loads else GEMMA.groups[:1]
    layout = replace(GEMMA, groups=groups, num_blocks=560)
    engine = TransferEngine(layout, load_failure_policy="recompute", **connect)
    offer = Offer(49_920, delay=2)
    failed = engine.add(text(50_000), offers=[replace(offer, fails=True), offer])
    loaded = engine.add(text(50_000, seed=1), offers=[offer])
    engine.drain()
    assert failed.num_output_tokens == 1
    assert engine.hits[loaded.request_id] == 49_920


@pytest.mark.parametrize("mamba_block_size", [None, 832])
@pytest.mark.parametrize("num_blocks", [49, 50])
def test_a_next_turn_while_the_last_is_being_stored(num_blocks, mamba_block_size):
    layout = replace(QWEN, num_blocks=num_blocks, mamba_block_size=mamba_block_size)
    engine = Simulator(layout, **simple_offload(400))
    engine.serve(range(32_000))
    request = engine.add(range(32_900), max_tokens=4)
    engine.drain()
    assert request.num_output_tokens == 4


@pytest.mark.parametrize("retention", [0, 8])
def test_a_lone_prompt_beside_windows_and_a_drafter(retention):
    groups = Group("swa", 2, 20), Group("mla", 8), Group("swa", 8, 14)
    settings = {"max_batched_tokens": 16, "max_model_len": 198, "spec_tokens": 3}
    engine = smallest(Layout(groups, retention=retention, **settings))
    request = engine.add(range(193))
    engine.drain()
    assert request.num_output_tokens == 1


@pytest.mark.parametrize("overlaps", [False, True])
def test_sessions_that_cannot_grow_take_turns(overlaps):
    """Neither client ends its session before both are answered."""
    layout = Layout((Group("full", 16),), num_blocks=9, async_scheduling=overlaps)
    engine = ShadowEngine(layout)
    for turn, length in enumerate((60, 30, 20)):
        for seed, name in enumerate("ab"):
            engine.feed(name, text(length, seed=2 * turn + seed))
        for name in "ab":
            engine.await_input(name)
    assert [engine.requests[name].num_prompt_tokens for name in "ab"] == [110, 110]


@pytest.mark.skipif(not STORES_ON_PREEMPTION, reason="this release has no such trigger")
def test_a_session_that_gives_way_spills_no_stop_token():
    layout = Layout((Group("full", 16),), num_blocks=9, async_scheduling=True)
    engine = ShadowEngine(layout, **cpu_offload(100, store_trigger="on_preemption"))
    prompts = (text(63, seed) for seed in itertools.count())
    stopping = (prompt for prompt in prompts if reply(prompt, 1)[0] in STOP_TOKENS)
    for name, prompt in zip("ab", stopping, strict=False):
        engine.feed(name, prompt, max_tokens=8, stops_early=True)
    engine.run(4)
    for name in "ab":
        engine.feed(name, text(10, seed=ord(name)))
    for name in "ab":
        engine.await_input(name)
    assert engine.worker.transfers.copies.tier, "nothing is spilled"
