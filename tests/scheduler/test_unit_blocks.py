"""Mamba blocks of one unit, beside the same tree with blocks of a page."""

import random
from dataclasses import replace
from statistics import fmean

import pytest
from shadow_engine import ShadowEngine, text

from kvpatch.sim import Group, Layout, Simulator, hybrid, min_blocks
from kvpatch.sim.connectors import cpu_offload, simple_offload

pytestmark = pytest.mark.patch("mamba-unit-blocks")

PAGE, UNIT = 832, 64
QWEN = Layout(
    (Group("full", PAGE), *[Group("mamba", PAGE)] * 3),
    UNIT,
    max_model_len=8192,
    max_num_seqs=256,
    resume_policy="fixed",
)
MTP = replace(QWEN, spec_tokens=2, lookahead=1)
SMALL = Layout(hybrid(32)[:2], 4, num_blocks=200, resume_policy="fixed")
DFLASH = replace(SMALL, groups=hybrid(32, "dflash", 40), spec_tokens=3)
LAYOUTS = {
    "plain": SMALL,
    "async": replace(SMALL, async_scheduling=True),
    "window": replace(SMALL, groups=hybrid(32, "swa", 41)),
    "dflash": DFLASH,
    "async dflash": replace(DFLASH, async_scheduling=True),
    "mtp": replace(
        SMALL,
        groups=(Group("full", 32, draft=True), Group("mamba", 32)),
        spec_tokens=2,
        lookahead=1,
    ),
    "exports": replace(SMALL, mamba_checkpoints=True, checkpoint_alignment=4),
    "dcp": replace(SMALL, dcp=2),
    "events": replace(SMALL, kv_events=True),
}


def with_pages(layout):
    """Mamba's block as stock has it."""
    return replace(layout, mamba_block_size=layout.groups[0].page)


def assert_replies_are_reused(layout, **connect):
    for length in range(5, 45, 3):
        engine = ShadowEngine(layout, **connect)
        request = engine.add(text(70), max_tokens=length)
        engine.drain()
        history = list(request.all_token_ids)
        hit = engine.serve(history + text(9, seed=1))
        assert hit >= (len(history) - 1) // layout.unit * layout.unit, length


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_reply_of_any_length_is_reused_to_its_last_unit(name):
    assert_replies_are_reused(LAYOUTS[name])


def test_a_short_reply_to_a_prompt_that_ends_on_a_unit():
    engine = ShadowEngine(SMALL)
    request = engine.add(text(72), max_tokens=2)
    engine.drain()
    assert engine.serve([*request.all_token_ids, 9]) == 72


def test_a_reply_is_reused_behind_a_tier():
    assert_replies_are_reused(DFLASH, **cpu_offload(100))


def test_simple_offload_takes_unit_blocks():
    _, mamba = Simulator(SMALL, **simple_offload(100)).layout.groups
    assert mamba.page == SMALL.unit


@pytest.mark.parametrize(
    "layout, connect",
    [
        (with_pages(SMALL), {}),
        (replace(SMALL, retention=None), {}),
        (replace(SMALL, spec_tokens=4), {}),
        (replace(SMALL, mamba_checkpoints=True, checkpoint_alignment=8), {}),
        (SMALL, cpu_offload(100, blocks_per_chunk=2)),
    ],
)
def test_the_block_stays_a_page_where_the_unit_is_unsafe(layout, connect):
    assert Simulator(layout, **connect).layout.groups == layout.groups


@pytest.mark.parametrize("layout", [QWEN, MTP])
def test_the_smallest_pool_is_no_larger(layout):
    assert min_blocks(layout) == min_blocks(with_pages(layout))


def fill_and_run(layout, pools):
    """Return the mean batch while requests wait, and all the tokens computed."""
    batches, tokens = [], 0
    for num_blocks in pools:
        simulator = Simulator(replace(layout, num_blocks=num_blocks))
        for token in range(72):
            simulator.add([token] * 1000, max_tokens=500)
        while simulator.scheduler.requests:
            output = simulator.step()
            tokens += output.total_num_scheduled_tokens
            if simulator.scheduler.waiting:
                batches.append(len(output.num_scheduled_tokens))
    return fmean(batches), tokens


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(
    "layout, pools",
    [(QWEN, [200]), pytest.param(MTP, [397, 400, 403, 406], marks=pytest.mark.slow)],
)
def test_a_full_pool_runs_as_many_requests(layout, pools, async_scheduling):
    """With drafts one request is 3% of a pool, so the sizes span one's blocks."""
    layout = replace(layout, async_scheduling=async_scheduling)
    batch, tokens = fill_and_run(layout, pools)
    stocks_batch, stocks_tokens = fill_and_run(with_pages(layout), pools)
    assert batch >= 0.95 * stocks_batch
    assert tokens <= 1.15 * stocks_tokens  # Preempted requests are computed again.


def passes_of_each_turn(layout, seed):
    rng, simulator = random.Random(seed), Simulator(layout)
    history, passes = [], []
    for turn in range(6):
        history += [turn + 10] * rng.choice([30, 200, 900, 1300])
        request = simulator.add(history, max_tokens=rng.randint(1, 100))
        before = simulator.num_steps
        while not request.num_output_tokens:
            simulator.step()
        passes.append(simulator.num_steps - before)
        simulator.drain()
        history = list(request.all_token_ids)
    return passes


@pytest.mark.parametrize("exports", [False, True])
@pytest.mark.parametrize("budget", [8192, 1024])
def test_a_turn_takes_no_more_forward_passes(exports, budget):
    layout = replace(QWEN, mamba_checkpoints=exports, max_batched_tokens=budget)
    layout = replace(layout, max_model_len=16384)
    for seed in range(5):
        ours, stocks = (
            passes_of_each_turn(x, seed) for x in (layout, with_pages(layout))
        )
        assert all(a <= b for a, b in zip(ours, stocks, strict=True)), (ours, stocks)
