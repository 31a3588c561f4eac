"""The scenarios of scenarios.py, under settings that only newer releases have."""

import functools
import math
from dataclasses import replace

import scenarios_streaming
from families import Family
from scenarios import (
    MAX_PROMPT,
    MAX_REPLY,
    SHAPES,
    Scenario,
    random_layout,
    random_offload_scenario,
    random_script,
    startable,
    without_a_drafter,
)
from scenarios_tight import tight_layout, tight_scenario
from shadow_connector import OffloadConnector, PrefillConnector

from kvpatch.sim import min_blocks, traits
from kvpatch.sim.capabilities import vllm
from kvpatch.sim.connectors import cpu_offload

TRIGGERS = getattr(vllm("v1.kv_offload.base"), "StoreTrigger", None)
STORES_ON_PREEMPTION = hasattr(TRIGGERS, "ON_PREEMPTION")


def aligned_chunks(rng, seed):
    """As under batch invariance. The backend exports, on the same grid."""
    layout = random_layout(rng, [shape for shape in SHAPES if "mamba" in shape])
    layout = startable(replace(layout, unit=rng.choice([None, layout.unit])))
    grid = layout.unit or math.gcd(*map(layout.span, layout.groups))
    alignment = rng.choice([size for size in (2, 4, 8) if grid % size == 0])
    layout = replace(
        layout,
        prefill_chunk_alignment=alignment,
        mamba_checkpoints=True,
        checkpoint_alignment=rng.choice([1, alignment]),
        max_num_seqs=rng.choice([1, 4, 8]),
        priority=not rng.randint(0, 3),
        chunk_limit=rng.choice([0, 0, 24]),
    )
    connector = rng.choice([None, None, None, OffloadConnector, PrefillConnector])
    script = random_script(rng, layout, connector)
    if rng.randint(0, 1):
        spare = rng.choice([0, 0, 2, 10, 40])
        layout = replace(layout, num_blocks=min_blocks(layout) + spare)
    return Scenario(layout, connector, seed=seed, script=script)


def tight_spills(rng, seed):
    """Sessions between turns and loads that fail are preempted too."""
    layout = tight_layout(rng, [("full",), *SHAPES[:2]])
    tier = cpu_offload(2000, store_trigger="on_preemption")
    if rng.randint(0, 1):
        return tight_scenario(rng, seed, layout, [tier], failure_rate=0.3)
    layout = replace(layout, max_model_len=MAX_PROMPT + 2 * MAX_REPLY)
    layout = startable(without_a_drafter(layout), **tier)
    layout = replace(layout, num_blocks=min_blocks(layout))
    script = scenarios_streaming.random_script(rng, max_open=3, has_tier=True)
    return Scenario(layout, seed=seed, script=script, **tier)


FAMILIES = (
    Family(
        "store-on-preemption",
        2_000_000,
        functools.partial(random_offload_scenario, on_preemption=True),
        30,
        is_runnable=STORES_ON_PREEMPTION,
    ),
    Family(
        "aligned-chunks",
        3_000_000,
        aligned_chunks,
        30,
        is_runnable=traits.aligned_prefill_chunks,
    ),
    Family(
        "tight-store-on-preemption",
        8_000_000,
        tight_spills,
        30,
        is_runnable=STORES_ON_PREEMPTION,
    ),
)
