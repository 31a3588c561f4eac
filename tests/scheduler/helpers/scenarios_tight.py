"""Requests that compete for a pool near the smallest, while transfers hold blocks."""

import functools
from dataclasses import replace

from families import Family
from scenarios import (
    MAX_REPLY,
    SHAPES,
    Scenario,
    random_layout,
    random_offer,
    random_prompt,
    random_tier,
    startable,
    with_a_known_drafter,
    with_one_page_size,
)
from scenarios_streaming import random_streaming_scenario
from shadow_connector import OffloadConnector, PrefillConnector
from shadow_engine import reply, text
from shadow_transfers import TransferEngine

from kvpatch.sim import as_built, min_blocks, traits
from kvpatch.sim.capabilities import vllm
from kvpatch.sim.connectors import multi, simple_offload

MOCKS = OffloadConnector, PrefillConnector


def tight_layout(rng, shapes):
    layout = random_layout(rng, shapes)
    if rng.randint(0, 1):
        layout = with_one_page_size(layout, layout.unit * rng.choice([2, 4]))
    layout = replace(
        layout,
        unit=rng.choice([None, layout.unit, layout.unit]),
        max_model_len=rng.randint(40, 150),
        retention=rng.choice([0, 0, None]),
        priority=not rng.randint(0, 4),
        eagle_drop=True,  # Beside a connector, a release that has it uses it.
    )
    mamba_pages = [group.page for group in layout.groups if group.kind == "mamba"]
    if mamba_pages and rng.randint(0, 1):  # Else a tree may lower it to the unit.
        layout = replace(layout, mamba_block_size=mamba_pages[0])
    return startable(as_built(layout))


def long_prompt(rng, layout, earlier):
    """One that may fill the pool by itself."""
    longest = layout.max_model_len - 1
    if earlier and rng.randint(0, 3):
        return random_prompt(rng, earlier[-6:])[:longest]
    length = rng.choice([rng.randint(1, longest), longest - rng.randint(0, 20)])
    return text(length, seed=rng.randint(0, 1 << 20))


def failing_offer(rng, layout, mock, prompt):
    offer = random_offer(rng, layout, mock, prompt)
    can_fail = traits.failed_loads or len(layout.groups) == 1
    return offer and replace(offer, fails=can_fail and not rng.randint(0, 3))


def random_bursts(rng, layout, mocks):
    """Between them the device forgets, a client leaves or the connector is reset."""
    script, earlier, count = [], [], 0
    for _ in range(rng.randint(4, 9)):
        for _ in range(rng.choice([1, 1, 2, 3, 4])):
            prompt = long_prompt(rng, layout, earlier)
            length = min(rng.randint(1, MAX_REPLY), layout.max_model_len - len(prompt))
            offers = [failing_offer(rng, layout, mock, prompt) for mock in mocks]
            request = {"prompt": prompt, "max_tokens": length, "offers": offers}
            script.append(("add", request))
            earlier += [prompt, prompt + reply(prompt, length)]
            count += 1
        script.append(("run", {"num_steps": rng.choice([rng.randint(1, 20), 200])}))
        mishap = rng.randint(0, 9)
        if mishap < 4:
            script.append(("evict_free", {"every": rng.choice([1, 1, 3])}))
        elif mishap < 6:
            script.append(("reset_connector", {"preempts": not rng.randint(0, 2)}))
        elif mishap == 6:
            script.append(("abort_at", {"name": str(rng.randrange(count))}))
    return script


def tight_scenario(rng, seed, layout, connectors, failure_rate=0):
    connect = connectors[0] if len(connectors) == 1 else multi(*connectors)
    layout = startable(layout, **connect)
    layout = replace(
        layout, num_blocks=min_blocks(layout) + rng.choice([0, 0, 1, 2, 5, 10, 30])
    )
    mocks = [each["connector"] for each in connectors if each["connector"] in MOCKS]
    engine = functools.partial(
        TransferEngine,
        failure_rate=failure_rate,
        load_failure_policy=rng.choice(["fail", "recompute", "recompute"]),
    )
    script = random_bursts(rng, layout, mocks)
    return Scenario(layout, seed=seed, script=script, engine=engine, **connect)


def random_mock(rng):
    return {"connector": rng.choice(MOCKS), "connector_settings": {}}


def parked_loads(rng, seed):
    layout = tight_layout(rng, [*SHAPES, ("full",), ("full",)])
    mocks = [random_mock(rng) for _ in range(rng.choice([1, 1, 2]))]
    return tight_scenario(rng, seed, layout, mocks)


def cpu_tier(rng, seed):
    layout, tier = tight_layout(rng, SHAPES), random_tier(rng)
    layout = with_a_known_drafter(startable(layout, **tier), tier)
    worker = vllm("distributed.kv_transfer.kv_connector.v1.offloading.worker")
    recovers = hasattr(worker.OffloadingConnectorWorker, "take_failed_recving")
    failure_rate = rng.choice([0, 0.3]) * recovers
    before = [random_mock(rng)] * (not rng.randint(0, 3))
    return tight_scenario(rng, seed, layout, [*before, tier], failure_rate)


def simple_cpu_tier(rng, seed):
    layout = tight_layout(rng, [shape for shape in SHAPES if "full" in shape])
    tier = simple_offload(rng.choice([8, 40, 2000, 2000]), lazy=not rng.randint(0, 3))
    before = [random_mock(rng)] * (not rng.randint(0, 3))
    return tight_scenario(rng, seed, layout, [*before, tier])


def sessions(rng, seed):
    """The pool may hold only one of them, and a client may wait on any."""
    scenario = random_streaming_scenario(rng, seed)
    num_blocks = min_blocks(scenario.layout) + rng.choice([0, 0, 2, 10])
    return replace(scenario, layout=replace(scenario.layout, num_blocks=num_blocks))


FAMILIES = (
    Family("parked-loads", 4_000_000, parked_loads, 40),
    Family("tight-offload", 5_000_000, cpu_tier, 40),
    Family("tight-simple-offload", 6_000_000, simple_cpu_tier, 40),
    Family("tight-streaming", 7_000_000, sessions, 40),
)
