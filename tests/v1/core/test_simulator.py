"""What `kvpatch.sim` promises beyond the scheduler's own behaviour."""

import subprocess
import sys

import planning
import pytest
import torch

from kvpatch.sim import Group, Layout, Simulator, min_blocks
from kvpatch.sim.capabilities import planner
from kvpatch.sim.layers import layer
from rig.paths import SCRIPTS


def test_the_simulator_and_the_probes_load_with_the_standard_library_alone():
    code = "import kvpatch.probes, kvpatch.sim as sim; sim.Layout(sim.hybrid(16))"
    subprocess.run([sys.executable, "-ES", "-c", code], cwd=SCRIPTS, check=True)


def test_groups_from_vllms_planner_replace_the_layouts():
    shape = {"num_kv_heads": 1, "head_size": 64, "dtype": torch.bfloat16}
    layers = {
        str(index): layer(kind, 128, block_size=32, **shape)
        for index, kind in enumerate(["swa", "swa", "full"] * 2)
    }
    base = planning.config()
    planned = {"groups": planner().get_kv_cache_groups(base, layers), "base": base}
    layout = Layout((), 16, max_model_len=2048, max_batched_tokens=256)
    simulator = Simulator(layout, **planned)
    assert len(simulator.cache.kv_cache_groups) == 3
    assert [simulator.serve(range(1010)) for _ in range(2)] == [0, 1008]
    same = Group("full", 32), *[Group("swa", 32, 128)] * 2
    by_hand = Layout(same, 16, max_model_len=2048, max_batched_tokens=256)
    assert min_blocks(layout, **planned) == min_blocks(by_hand)


def test_a_layout_that_vllm_refuses_has_no_smallest_pool():
    with pytest.raises(ValueError, match="prefix_match_unit"):
        min_blocks(Layout((Group("full", 32), Group("swa", 32, 64)), unit=5))
