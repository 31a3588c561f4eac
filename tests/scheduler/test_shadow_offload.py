"""The real OffloadingConnector under the shadow worker: inputs that once failed, and
controls of the worker's order."""

from dataclasses import replace

import pytest
from shadow_connector import Offer, OffloadConnector
from shadow_engine import ShadowEngine, text
from shadow_worker import WrongKV

from kvpatch.sim import Group, Layout
from kvpatch.sim.connectors import cpu_offload

MAMBA = Group("full", 16), Group("mamba", 16)
SMALL_GEMMA = Group("full", 32), *[Group("swa", 16, 1024)] * 5


@pytest.mark.parametrize("unit", [None, 16])
@pytest.mark.parametrize("forgets", [False, True])
def test_a_prefix_of_an_earlier_prompt_that_ends_on_a_block(unit, forgets):
    engine = ShadowEngine(Layout(SMALL_GEMMA, unit), **cpu_offload(4000))
    prompt = text(6000)
    assert engine.serve(prompt) == 0
    if forgets:
        engine.reset_device_cache()
    assert engine.serve(prompt[:4896]) < 4896
    assert engine.serve(prompt) >= 5984


@pytest.mark.parametrize("unit", [None, 2])
@pytest.mark.parametrize("max_tokens", [1, 8])
def test_such_a_prefix_beside_a_drafter_under_a_small_budget(unit, max_tokens):
    groups = Group("full", 6), Group("dflash", 6, 11)
    layout = Layout(groups, unit, max_batched_tokens=13, async_scheduling=True)
    engine = ShadowEngine(replace(layout, spec_tokens=3), **cpu_offload(100))
    assert engine.serve(text(38), max_tokens) == 0
    assert engine.serve(text(18), max_tokens) < 18
    assert engine.serve(text(38), max_tokens) >= 30


@pytest.mark.parametrize("groups", [MAMBA, SMALL_GEMMA[:2]], ids=["mamba", "window"])
def test_a_prompt_comes_back_under_a_budget_for_synchronous_loads(groups):
    tier = cpu_offload(100, sync_load_budget_bytes=1 << 50)
    engine = ShadowEngine(Layout(groups), **tier)
    engine.serve(text(296))
    engine.reset_device_cache()
    assert engine.serve(text(326)) == 288
    config = engine.scheduler.connector.connector_scheduler.config
    is_sync = hasattr(config, "sync_load_budget_bytes") and groups != MAMBA
    assert engine.worker.transfers.num_sync_loads == is_sync


def test_worker_notices_a_synchronous_load_that_misses_the_running_state():
    def resume(engine):
        return engine.serve(text(40), offer=Offer(32, is_async=False))

    assert resume(ShadowEngine(Layout(MAMBA), OffloadConnector)) == 32
    engine = ShadowEngine(Layout(MAMBA), OffloadConnector)
    engine.worker.transfers.fill_running_states = lambda load: None
    with pytest.raises(WrongKV, match="wrong state at 32"):
        resume(engine)


def test_worker_notices_a_block_that_is_reused_before_its_store_ends():
    def hit_after_reuse(waits):
        layout = Layout(MAMBA[:1], num_blocks=4, max_model_len=48)
        engine = ShadowEngine(layout, **cpu_offload(100))
        if not waits:
            engine.worker.transfers.copies.wait = lambda jobs: None
        engine.burst([text(40), text(40, seed=1)])
        return engine.serve(text(40))

    assert hit_after_reuse(waits=True) == 32
    with pytest.raises(WrongKV, match="reads wrong KV"):
        hit_after_reuse(waits=False)


def test_worker_notices_a_load_of_a_chunk_that_was_never_written():
    engine = ShadowEngine(Layout(MAMBA[:1]), **cpu_offload(100))
    engine.serve(text(40))
    engine.reset_device_cache()
    engine.worker.transfers.copies.tier.clear()
    with pytest.raises(WrongKV, match="reads wrong KV"):
        engine.serve(text(40))


@pytest.mark.patch("diffusion-read-only")
@pytest.mark.parametrize("read_only, hit", [(False, 64), (True, 32)])
def test_only_a_committed_canvas_is_stored(read_only, hit):
    layout = Layout((Group("full", 32),), scheduler="diffusion", spec_tokens=8)
    engine = ShadowEngine(layout, **cpu_offload(100, offload_prompt_only=False))
    request = engine.add(text(60), max_tokens=8, diffusion_read_only=read_only)
    engine.drain()
    engine.reset_device_cache()
    assert engine.serve(list(request.all_token_ids)) == hit
