"""Traffic on which a resume policy could lose to stock, in prefill or in work."""

import gc
import itertools
import random
import tracemalloc
from dataclasses import replace

import pytest

from kvpatch.sim import Group, Layout, Simulator, traits
from kvpatch.traffic import yardsticks
from kvpatch.traffic.calls import Call, Workload
from kvpatch.traffic.replay import Replayer, tokens_of

pytestmark = pytest.mark.patch("resume-points")

GEMMA = Group("full", 256), *[Group("swa", 256, 1024)] * 5
SMALL_GEMMA = Group("full", 32), *[Group("swa", 16, 1024)] * 5
_tokens = itertools.count(10)


def run(length):
    return next(_tokens), length


def turns(start, count, added):
    prompts = [start]
    for _ in range(count - 1):
        prompts.append((*prompts[-1], run(added)))
    return prompts


def in_turn(*conversations):
    return [prompt for each in zip(*conversations, strict=True) for prompt in each]


def prefill(layout, prompts, reply, is_full):
    calls = (Call(prompt, run(reply), i) for i, prompt in enumerate(prompts))
    workload = Workload("test", tuple(calls))
    simulator = Simulator(replace(layout, max_model_len=workload.longest + 256))
    if is_full:
        simulator.fill_pool()
    return yardsticks.score(workload, Replayer(workload).run(simulator).hits)


def document_chats(system):
    return in_turn(*(turns((*system, run(10_000)), 6, 100) for _ in range(16)))


def another_tenant_first():
    shared = run(600)
    return [(shared, run(9000)), (shared, run(9000)), *document_chats(())]


def dropped_thinking():
    kept, prompts = (run(10_100),), []
    for _ in range(3):
        prompts += turns(kept, 9, 1500)
        kept = *kept, run(200)
    return prompts


TRAFFIC = {
    "document chats": (GEMMA, 1562, document_chats((run(1000),)), 1, False),
    "another tenant first": (GEMMA, 1562, another_tenant_first(), 1, False),
    "unused replies": (
        (Group("full", 32), *[Group("swa", 32, 128)] * 5),
        1300,
        [(run(200),) for _ in range(36)] * 5,
        135,
        False,
    ),
    "a replay": (GEMMA, 2343, turns((run(20_000),), 12, 8000) * 2, 1, True),
    "dropped thinking": (SMALL_GEMMA, 12_500, dropped_thinking(), 1, True),
}


@pytest.mark.parametrize("unit", [None, 16])
@pytest.mark.parametrize("name", TRAFFIC)
def test_prefill_is_within_two_percent_of_stocks(name, unit):
    groups, num_blocks, *traffic = TRAFFIC[name]
    layout = Layout(groups, num_blocks=num_blocks)
    stock = prefill(replace(layout, resume_policy="fixed"), *traffic)
    ours = prefill(replace(layout, unit=unit), *traffic)
    assert ours.prefill_tokens <= 1.02 * stock.prefill_tokens


def count_calls(monkeypatch, owner, name):
    calls, original = itertools.count(), getattr(owner, name)

    def counted(*args, **kwargs):
        next(calls)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_a_saturated_scheduler_moves_each_block_a_few_times_at_most(monkeypatch):
    groups = Group("full", 64), *[Group("swa", 64, 1024)] * 6
    simulator = Simulator(Layout(groups, num_blocks=6000, max_num_seqs=256))
    moves = count_calls(monkeypatch, simulator.pool.free_block_queue, "remove")
    for index in range(80):
        simulator.add(tokens_of([run(1500)]), 10 + index % 40)
    simulator.drain()
    assert next(moves) <= 80 * 7 * 1500 // 64


def test_an_abort_does_no_work_for_the_rest_of_its_prompt(monkeypatch):
    layout = Layout((Group("full", 64), Group("swa", 64, 128)), max_model_len=1 << 19)
    simulator, system = Simulator(replace(layout, num_blocks=20_000)), run(1000)
    for _ in range(2):
        simulator.serve(tokens_of([system, run(1 << 18)]))
    request = simulator.add(tokens_of([system, run(1 << 18)]))
    simulator.step()
    keys = simulator.pool.cached_block_hash_to_block
    lookups = count_calls(monkeypatch, keys, "get_one_block")
    simulator.abort(request)
    assert next(lookups) < 10


@pytest.mark.parametrize("unit", [None, 16])
def test_bursts_of_a_cached_prompt_leave_nothing_behind(unit):
    layout = Layout((Group("full", 64), Group("swa", 64, 128)), unit, num_blocks=400)
    simulator, prompt = Simulator(layout), tokens_of([run(1000)])

    def memory_after(bursts):
        for _ in range(bursts):
            for _ in range(32):
                simulator.add(prompt)
            simulator.drain()
        simulator.hits.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = memory_after(16), memory_after(8)
    finally:
        tracemalloc.stop()
    assert after - before < 8 * 32 * 64  # Bytes for each request.


def test_samples_of_a_cold_prompt_are_looked_up_as_often_as_on_stock(monkeypatch):
    def lookups(policy):
        groups = Group("full", 64), *[Group("mamba", 64)] * 2
        layout = Layout(groups, resume_policy=policy, max_num_seqs=256)
        simulator = Simulator(layout)
        decode = simulator.add(tokens_of([run(10)]), 20)
        simulator.drain(until=lambda: decode.num_output_tokens)
        calls = count_calls(monkeypatch, simulator.manager, "get_computed_blocks")
        prompt = tokens_of([run(60_000)])
        for _ in range(32):
            simulator.add(prompt)
        simulator.drain()
        return next(calls)

    assert lookups("adaptive") <= lookups("fixed")


def closed_loop_hit_share(layout):
    """16 sessions grow from 2,000 tokens. The share of possible hits that they get."""
    prompts, calls = [(run(2000),) for _ in range(16)], []
    for _ in range(12):
        for session, prompt in enumerate(prompts):
            calls.append(Call(prompt, run(256), session))
            prompts[session] = *prompt, run(250)
    workload = Workload("closed loop", tuple(calls))
    hits = Replayer(workload).run(Simulator(layout), in_flight=16).hits
    return sum(hits) / sum(workload.limits)


def test_a_running_requests_state_outlasts_obsolete_ones():
    """vLLM issue 61281."""
    groups = Group("full", 576), *[Group("mamba", 576)] * 3
    layout = Layout(
        groups, 16, num_blocks=288, max_batched_tokens=2048, async_scheduling=True
    )
    assert closed_loop_hit_share(layout) >= (0.79 if traits.unit_blocks else 0.76)


def test_a_tip_keeps_the_window_that_it_shares_with_the_last_reply():
    simulator = Simulator(Layout((Group("full", 256), Group("swa", 32, 128)), 32))
    first = simulator.add(tokens_of([run(1600)]), 600)
    simulator.drain()
    second = [*first.all_token_ids, *tokens_of([run(30)])]
    assert simulator.serve(second) == 2176
    blocks = simulator.pool.blocks
    simulator.pool.evict_blocks({block.block_id for block in blocks if block.is_spare})
    assert simulator.serve([*second, *tokens_of([run(100)])]) == 2208


QWEN = Group("full", 832), *[Group("mamba", 832)] * 3


def full(layout):
    simulator = Simulator(layout)
    simulator.fill_pool()
    return simulator


@pytest.mark.parametrize("length, hit", [(1500, 1472), (500, 448)])
def test_a_resend_after_the_next_turn_hits_as_on_stock_with_the_unit(length, hit):
    groups = Group("full", 512), Group("mamba", 512)
    simulator = full(Layout(groups, 64, num_blocks=160, max_model_len=8192))
    first = run(length)
    for prompt in ([first], [first, run(700)], [run(length)], [run(length)]):
        simulator.serve(tokens_of(prompt))
    assert simulator.serve(tokens_of([first])) == hit


@pytest.mark.parametrize("unit", [None, 64])
def test_a_tenant_that_no_room_would_help_costs_another_no_edit(unit):
    """Agents replace a quarter of their messages, beside a cycle of documents."""
    rng, prompts = random.Random(0), []
    documents, agents = (
        [(run(20_000),) for _ in range(20)],
        [(run(8000),) for _ in range(4)],
    )
    for turn in range(30):
        prompts.append(documents[turn % 20])
        for index, earlier in enumerate(agents):
            prompts.append((*earlier, run(600)))
            agents[index] = earlier if rng.random() < 0.25 else prompts[-1]
    layout = Layout(GEMMA, num_blocks=1200)
    stock = prefill(replace(layout, resume_policy="fixed"), prompts, 1, True)
    ours = prefill(replace(layout, unit=unit), prompts, 1, True)
    assert ours.prefill_tokens <= 1.02 * stock.prefill_tokens


def test_beside_mamba_a_turn_that_drops_its_thinking_finds_the_one_before():
    simulator = full(Layout(QWEN, 16, num_blocks=600, max_model_len=32_768))
    prompts = dropped_thinking()
    hits = [simulator.serve(tokens_of(prompt)) for prompt in prompts]
    assert min(hits[9], hits[18]) >= 10_100 // 832 * 832


def test_an_idle_prompt_lasts_as_long_beside_prompts_that_never_return():
    """With no hit to show that more is unused, added points hold only their share."""

    def outlived(layout):
        simulator = full(replace(layout, max_model_len=8192))
        idle = tokens_of([run(3000)])
        simulator.serve(idle)
        for count in itertools.count():
            if not simulator.lookup(idle):
                return count
            simulator.serve(tokens_of([run(2000)]))

    stock = Layout(QWEN, num_blocks=475, resume_policy="fixed")
    assert outlived(Layout(QWEN, 64, num_blocks=500)) >= outlived(stock) - 1


def test_a_short_question_beside_dflash_finds_the_page_below_a_branch():
    groups = Group("full", 3584), Group("mamba", 3584), Group("dflash", 64, 2048)
    layout = Layout(groups, 64, num_blocks=270, max_model_len=65_536, spec_tokens=3)
    simulator, system, hits = full(layout), run(25_568), []
    for tail in [3000] * 12 + [1700]:
        hits.append(simulator.serve(tokens_of([system, run(tail)])))
        simulator.serve(tokens_of([run(60_000)]))
    assert min(hits[3:]) >= 25_088


@pytest.mark.parametrize("groups", [GEMMA, QWEN], ids=["window", "mamba"])
def test_a_system_prompt_hits_from_its_second_user_in_a_full_pool(groups):
    simulator = full(Layout(groups, 64, num_blocks=1000, max_model_len=16_384))
    system, stops = (run(2999), (2, 1)), {"stop_token_ids": [2]}
    hits = []
    for _ in range(2):
        hits.append(simulator.serve(tokens_of([*system, run(1500)]), sampling=stops))
        simulator.serve(tokens_of([run(2000)]))
    assert hits == [0, 2944]
