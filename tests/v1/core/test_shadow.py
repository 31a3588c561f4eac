"""Seeded scenarios through the shadow worker. `fuzz.py` replays a seed."""

import os
from pathlib import Path

import pytest
from outcomes import KINDS

from kvpatch.pins import Tier
from kvpatch.sim import min_blocks, traits
from rig import overlay, trees

TIER = trees.pin_of(Path(os.environ[overlay.TREE_VARIABLE])).tier


# A fixes-only release promises right KV, and keeps stock's other faults.
@pytest.mark.parametrize("kind", KINDS if TIER is Tier.FULL else ["wrong-kv"])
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
