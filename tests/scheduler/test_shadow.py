"""Seeded scenarios through the shadow worker. `fuzz.py` replays a seed."""

import os
from operator import attrgetter
from pathlib import Path

import outcomes
import pytest
from families import random_scenario, runnable_families
from scenarios import FAMILIES

from kvpatch.pins import Tier
from kvpatch.sim import min_blocks, traits
from kvpatch.sim.layers import PAGE_BYTES
from rig import overlay, trees

TREE = Path(os.environ[overlay.TREE_VARIABLE])
# A fixes-only release promises right KV, and keeps stock's other faults.
KINDS = outcomes.KINDS if trees.pin_of(TREE).tier is Tier.FULL else ["wrong-kv"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_scenario_has_this_fault(kind, scenarios, ours):
    failed = [
        f"seed {scenario.seed}: {outcome.faults[kind]}"
        for scenario, outcome in zip(scenarios, ours, strict=True)
        if kind in outcome.faults
    ]
    assert not failed, "\n".join(failed)


def test_the_scenarios_reach_every_setting(scenarios):
    layouts = [scenario.layout for scenario in scenarios]
    assert {layout.scheduler for layout in layouts} == set(traits.schedulers)
    assert any(not x.chunked_prefill and x.encoder_budget for x in layouts)
    assert any(x.bidirectional_images for x in layouts)
    exports = {x.checkpoint_alignment for x in layouts if x.mamba_checkpoints}
    assert exports == ({1, 16} if traits.mamba_checkpoints else set())
    assert any(s.layout.priority and s.connector for s in scenarios)
    full = [scenario.layout for scenario in scenarios if scenario.starts_full]
    assert any(layout.num_blocks == min_blocks(layout) for layout in full)


def test_the_offload_scenarios_load_from_every_kind_of_tier(scenarios, ours):
    loading = [s for s, o in zip(scenarios, ours, strict=True) if o.num_loads]
    tiers = [scenario.connector_settings for scenario in loading]
    assert {tier.get("blocks_per_chunk", 1) for tier in tiers} == {1, 2, 3}
    assert {tier["offload_prompt_only"] for tier in tiers} == {False, True}
    assert any(tier["cpu_bytes_to_use"] <= 16 * PAGE_BYTES for tier in tiers)
    assert any(s.layout.has_mamba and s.layout.spec_tokens for s in loading)


def faults_of(seeds):
    return "\n".join(
        f"seed {seed}: {kind}: {message}"
        for seed in seeds
        for kind, message in outcomes.run(random_scenario(seed)).faults.items()
        if kind in KINDS
    )


@pytest.mark.parametrize(
    "family",
    [f for f in runnable_families() if f not in FAMILIES],
    ids=attrgetter("name"),
)
def test_no_scenario_of_a_further_family_has_a_fault(family):
    assert not faults_of(family.quick_seeds)


@pytest.mark.slow
@pytest.mark.parametrize("family", runnable_families(), ids=attrgetter("name"))
def test_no_further_scenario_has_a_fault(family):
    first = family.quick_seeds.stop
    assert not faults_of(range(first, first + 150))


def test_the_runners_move_mamba_states_after_copies_and_before_loads():
    """The shadow worker's order is read off these calls."""
    v1 = "_update_states", "preprocess_mamba", "maybe_get_kv_connector_output"
    v2 = "update_requests", "preprocess_state", "pre_forward"
    steps = {
        "gpu_model_runner.py": v1,
        "gpu/model_runner.py": v2,
        "cpu/standalone_model_runner.py": v2,
    }
    runners = [name for name in steps if (TREE / "vllm/v1/worker" / name).exists()]
    assert runners
    for name in runners:
        source = (TREE / "vllm/v1/worker" / name).read_text()
        step = source[source.index("def execute_model(") :]
        places = [step.index(f".{call}(") for call in steps[name]]
        assert places == sorted(places), name
