"""The measurements of the part `uptime`, in a `Side`'s process."""

import gc
import itertools
import random
import statistics
import time
from dataclasses import replace

from benchmark.meters import frozen_heap
from kvpatch.sim import Layout, Simulator, min_blocks
from kvpatch.sim.capabilities import cache_utils
from kvpatch.traffic.replay import tokens_of

POOL = 40_000
SYSTEM_PROMPT = 1060
QUESTION = (20, 60)
REPLY = 4
_LAPS, _LAP = 10, 20
_STEPS = 30


def requests(layout: Layout, young: int, aged: int) -> tuple[float, float]:
    """Seconds for a question on one system prompt, after so many others."""
    lengths, tokens = random.Random(0), itertools.count(2)

    def ask(simulator: Simulator, count: int) -> float:
        start = time.thread_time()
        for _ in range(count):
            question = next(tokens), lengths.randint(*QUESTION)
            simulator.serve(tokens_of([(1, SYSTEM_PROMPT), question]), REPLY)
        return (time.thread_time() - start) / count

    new, old = (Simulator(replace(layout, num_blocks=POOL)) for _ in range(2))
    with frozen_heap():
        ask(old, aged)
        ask(new, young)
        # They take turns, so that they see the same machine.
        laps = [(ask(new, _LAP), ask(old, _LAP)) for _ in range(_LAPS)]
    return statistics.median(a for a, _ in laps), statistics.median(b for _, b in laps)


def waiting_step(layout: Layout, length: int) -> float:
    """Seconds for a step while a request waits for room, cached but for its window."""
    layout = replace(layout, max_model_len=length + 1024)
    simulator = Simulator(replace(layout, num_blocks=min_blocks(layout) + 16))
    prompt = tokens_of([(1, length)])
    simulator.serve(prompt)
    other = simulator.add(tokens_of([(2, length // 2)]), 1000)
    simulator.drain(until=lambda: other.num_output_tokens > 0)
    full = {i for i, group in enumerate(layout.groups) if group.kind in ("full", "mla")}
    simulator.pool.evict_blocks(
        {
            block.block_id
            for block in simulator.pool.blocks
            if block.block_hash
            and not block.ref_cnt
            and cache_utils().get_group_id(block.block_hash) not in full
        }
    )
    waiting = simulator.add(prompt)
    laps = []
    with frozen_heap():
        for _ in range(_STEPS):
            start = time.thread_time()
            simulator.step()
            laps.append(time.thread_time() - start)
    if waiting.request_id in simulator.hits:
        raise RuntimeError(f"a request of {length} tokens did not wait on {layout}")
    return statistics.median(laps)


def collector(layout: Layout, blocks: int) -> tuple[int, int, float]:
    """The objects that filling a pool adds, those left by a reset, and their pause."""
    simulator = Simulator(replace(layout, num_blocks=blocks, max_model_len=8192))
    gc.collect()
    with frozen_heap():
        simulator.fill_pool()
        gc.collect()
        objects = len(gc.get_objects())
        start = time.thread_time()
        gc.collect()
        seconds = time.thread_time() - start
        simulator.scheduler.reset_prefix_cache()
        gc.collect()
        return objects, len(gc.get_objects()), seconds
