"""A replay's short cuts change no hit, on the tree under test."""

import itertools
import random
from dataclasses import replace

import pytest

from kvpatch.advise import description
from kvpatch.sim import Simulator, min_blocks
from kvpatch.sim.connectors import cpu_offload
from kvpatch.traffic.calls import Call, Workload
from kvpatch.traffic.replay import Replayer, tokens_of

pytestmark = pytest.mark.needs_vllm
LAYOUTS = [
    "full block=64; swa block=32 window=100 count=2; unit=16 async_scheduling=true",
    "full block=128; swa block=128 window=200; retention=dense",
    "full block=128; mamba block=128 count=2; unit=16 async_scheduling=true",
    (
        "full block=128; mamba block=128; dflash block=128 window=200;"
        " unit=64 spec_tokens=3"
    ),
    (
        "full block=128; swa block=128 window=200 draft=true; spec_tokens=2 "
        "lookahead=1 async_scheduling=true"
    ),
]


def chats(sessions=4, turns=4):
    lengths, tokens = random.Random(1), itertools.count(1)
    prompts, calls = [()] * sessions, []
    for session in lengths.sample([*range(sessions)] * turns, sessions * turns):
        message, reply = ((next(tokens), lengths.randint(20, 300)) for _ in range(2))
        calls.append(Call((*prompts[session], message), reply, session))
        prompts[session] += message, reply
    return Workload("chats", tuple(calls))


def tight(text, workload):
    layout = replace(description.load(text).layout, max_model_len=workload.longest + 8)
    return replace(layout, num_blocks=min_blocks(layout) * 3 // 2)


def eviction_order(simulator):
    free = simulator.pool.free_block_queue.get_all_free_blocks()
    return [block.block_hash for block in free if block.block_hash]


@pytest.mark.parametrize(
    ("text", "offloads"),
    [*((text, False) for text in LAYOUTS), *((text, True) for text in LAYOUTS[1:3])],
)
def test_skipped_steps_and_reused_hashes_leave_the_same_cache(text, offloads):
    workload = chats()
    tier = cpu_offload(1000) if offloads else {}
    quick, slow = (Simulator(tight(text, workload), **tier) for _ in range(2))
    hits = []
    for call in workload.calls:
        request = slow.add(tokens_of(call.prompt), call.reply_length)
        slow.worker.reply_tokens[request.request_id] = call.reply[0]
        while slow.scheduler.requests:
            slow.step()
        slow.drain()
        hits.append(slow.hits[request.request_id])
    found = Replayer(workload).run(quick)
    assert (found.hits, found.recomputed) == (hits, 0)
    assert eviction_order(quick) == eviction_order(slow)
    assert 0 < sum(hits) < sum(workload.limits)
    assert quick.worker.blocks_loaded == slow.worker.blocks_loaded >= offloads
    assert quick.num_steps < 0.7 * slow.num_steps


def test_a_reply_that_repeats_earlier_text_is_generated_as_recorded():
    first = Call(((1, 40),), (3, 40), reply_start=((2, 40),))
    workload = Workload("any", (first, Call(((1, 40), (2, 40), (3, 50)), (4, 1))))
    simulator = Simulator(description.load("full block=16").layout)
    assert Replayer(workload).run(simulator).hits == [0, 112]


def test_requests_in_flight_together_count_what_preemption_costs():
    calls = (Call(((n, 100),), (9, 200), session=n) for n in range(1, 5))
    layout = description.load("full block=16; max_model_len=400").layout
    simulator = Simulator(replace(layout, num_blocks=32))
    found = Replayer(Workload("any", tuple(calls))).run(simulator, in_flight=4)
    assert found.mean_in_flight == 2.5
    assert found.recomputed > 0


@pytest.mark.patch("mamba-unit-blocks")
@pytest.mark.parametrize(("ends", "hit"), [((), 0), ((999,), 992)])
def test_the_server_sees_where_a_system_prompt_ends(ends, hit):
    calls = (Call(((1, 1000), (n, 3000)), (9, 1), message_ends=ends) for n in (2, 3))
    layout = description.load("full block=256; mamba block=256; unit=16").layout
    found = Replayer(Workload("any", tuple(calls))).run(Simulator(layout))
    assert found.hits == [0, hit]
