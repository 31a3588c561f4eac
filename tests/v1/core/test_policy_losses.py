"""Traffic on which a resume policy could lose to stock, in prefill or in work."""

import gc
import itertools
import tracemalloc
from dataclasses import replace

import pytest

from kvpatch.sim import Group, Layout, Simulator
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
    assert closed_loop_hit_share(layout) >= 0.79


def test_a_tip_keeps_the_window_that_it_shares_with_the_last_reply():
    simulator = Simulator(Layout((Group("full", 256), Group("swa", 32, 128)), 32))
    first = simulator.add(tokens_of([run(1600)]), 600)
    simulator.drain()
    second = [*first.all_token_ids, *tokens_of([run(30)])]
    assert simulator.serve(second) == 2176
    blocks = simulator.pool.blocks
    simulator.pool.evict_blocks({block.block_id for block in blocks if block.is_spare})
    assert simulator.serve([*second, *tokens_of([run(100)])]) == 2208
