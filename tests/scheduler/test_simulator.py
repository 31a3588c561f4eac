"""What `kvpatch.sim` promises beyond the scheduler's own behaviour."""

import subprocess
import sys

import planning
import pytest
import torch
from vllm.v1.core.sched.scheduler import Scheduler

from kvpatch.sim import Group, Layout, Simulator, min_blocks
from kvpatch.sim.capabilities import planner
from kvpatch.sim.connectors import cpu_offload
from kvpatch.sim.layers import layer
from rig.paths import SCRIPTS


def test_the_simulator_and_the_probes_load_with_the_standard_library_alone():
    code = "import kvpatch.check.probes, kvpatch.sim as sim; sim.Layout(sim.hybrid(16))"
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


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("blocks_per_chunk", [1, 2])
def test_a_prompt_comes_back_from_the_cpu_tier(blocks_per_chunk, is_async):
    groups = Group("full", 16), Group("swa", 16, 32)
    layout = Layout(groups, retention=None, async_scheduling=is_async)
    simulator = Simulator(layout, **cpu_offload(100, blocks_per_chunk))
    assert simulator.serve(range(170)) == 0
    assert simulator.scheduler.reset_prefix_cache()
    assert simulator.serve(range(170)) == 160
    assert (simulator.worker.blocks_stored, simulator.worker.blocks_loaded) == (20, 12)


@pytest.mark.parametrize("num_chunks, hit", [(20, 160), (10, 0)])
def test_the_cpu_tier_has_the_size_that_was_asked(num_chunks, hit):
    simulator = Simulator(Layout((Group("full", 16),)), **cpu_offload(num_chunks))
    simulator.serve(range(170))
    simulator.serve(range(1000, 1170))
    assert simulator.scheduler.reset_prefix_cache()
    assert simulator.serve(range(170)) == hit


@pytest.mark.parametrize("size", [{}, {"num_chunks": 1, "cpu_bytes_to_use": 1}])
def test_a_cpu_tier_has_one_size(size):
    with pytest.raises(ValueError, match="num_chunks or"):
        cpu_offload(**size)


class Plugin(Scheduler):
    pass


@pytest.mark.parametrize("given", [Plugin, f"{__name__}.Plugin"])
def test_a_scheduler_class_replaces_vllms(given):
    simulator = Simulator(Layout((Group("full", 16),)), scheduler_cls=given)
    assert type(simulator.scheduler) is Plugin
