"""Controls: each check fails when vLLM is broken on purpose."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace as Claim
from unittest import mock

import outcomes
import pytest
from scenarios import Scenario
from shadow_checks import FalseCommonPrefix, FalseEvent, Leak, check_common_prefix
from shadow_engine import ShadowEngine, image, text
from shadow_worker import WrongKV
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import (
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)

from kvpatch.sim import Group, Layout, Stalled, traits

WINDOWED = Group("full", 32), Group("swa", 32, 64)


def test_worker_notices_a_copy_of_an_unwritten_page(monkeypatch):
    engine = ShadowEngine(Layout(WINDOWED, 4))
    if hasattr(engine.pool, "is_block_unmaterialized"):
        engine.pool.is_block_unmaterialized = lambda block: False
    else:
        monkeypatch.setattr(
            SingleTypeKVCacheManager, "hit_awaits_this_step", lambda *args: False
        )
    engine.verify = lambda *_: None  # Only the worker's own checks.
    with pytest.raises(WrongKV, match="reads wrong KV"):
        engine.burst([text(50)] * 2)


def unchecked_window():
    """A context in which a lookup checks the last page of a window alone."""
    if traits.layer_configs:
        return mock.patch.object(
            SlidingWindowManager, "sliding_window_reach", return_value=1
        )
    lookup = SlidingWindowManager.find_longest_cache_hit

    def narrow(kv_cache_spec, **arguments):
        spec = replace(kv_cache_spec, sliding_window=2)
        return lookup(kv_cache_spec=spec, **arguments)

    return mock.patch.object(SlidingWindowManager, "find_longest_cache_hit", narrow)


def test_worker_notices_a_window_that_is_not_checked():
    engine = ShadowEngine(Layout(WINDOWED, 4))
    name = engine.add(text(150), max_tokens=2).request_id
    engine.step()
    inner_page = engine.worker.seqs[name].tables[1][3]
    engine.drain()
    engine.pool.evict_blocks({inner_page})
    with unchecked_window(), pytest.raises(WrongKV, match="reads wrong KV"):
        engine.serve(text(150))


def test_worker_notices_a_dropped_copy(monkeypatch):
    engine = ShadowEngine(Layout(WINDOWED, 4))
    engine.serve(text(50))
    monkeypatch.setattr(engine.worker, "copy", lambda copies: None)
    with pytest.raises(WrongKV, match="reads wrong KV"):
        engine.serve(text(50))


def test_worker_notices_a_chunk_that_ends_in_a_bidirectional_image():
    layout = Layout(WINDOWED, max_batched_tokens=32, encoder_budget=32)
    prompt = text(25) + image(14) + text(9)
    assert ShadowEngine(layout).serve(prompt) == 0
    engine = ShadowEngine(replace(layout, bidirectional_images=True))
    assert engine.serve(prompt) == 0
    engine.config.scheduler_config.disable_chunked_mm_input = False
    with pytest.raises(WrongKV, match="bidirectional span"):
        engine.serve(text(25, seed=1) + image(14, seed=1) + text(9))


def test_worker_notices_a_hit_on_another_image(monkeypatch):
    engine = ShadowEngine(Layout(WINDOWED, encoder_budget=32))
    prompts = [image(14, seed) + text(40) for seed in range(4)]
    assert [engine.serve(prompt) for prompt in prompts[:2]] == [0, 0]
    monkeypatch.setattr(
        kv_cache_utils, "generate_block_hash_extra_keys", lambda *_: (None, 0)
    )
    with pytest.raises(WrongKV, match="reads wrong KV"):
        engine.burst(prompts[2:])


@pytest.mark.patch("reuse-reply")
def test_worker_notices_a_prefix_lm_that_is_cached_as_causal(monkeypatch):
    engine = ShadowEngine(Layout(WINDOWED[:1], scheduler="prefix_lm"))
    assert [engine.serve(text(90), prefix_lm_len=n) for n in (70, 70, 80)] == [0, 64, 0]
    monkeypatch.setattr(engine.scheduler, "_salt_by_kind", lambda request: None)
    engine.serve(text(90), prefix_lm_len=70)
    with pytest.raises(WrongKV, match="reads wrong KV"):
        engine.serve(text(90), prefix_lm_len=80)


@pytest.mark.patch("reuse-reply")
@pytest.mark.parametrize("read_only", [False, True])
def test_worker_tells_a_committed_canvas_from_one_that_is_not(read_only):
    engine = ShadowEngine(Layout(WINDOWED[:1], scheduler="diffusion", spec_tokens=8))
    extra = {"diffusion_read_only": True} if read_only else {}
    request = engine.add(text(28), max_tokens=8, **extra)
    engine.run(2)
    (block, *_), tokens = (
        engine.worker.seqs["0"].tables[0],
        engine.worker.seqs["0"].tokens,
    )
    engine.drain()
    assert request.num_tokens == 36
    # Whatever the scheduler made of the canvas, its first block is now cached.
    engine.pool.evict_blocks({block})
    request = engine.request(tokens)
    engine.pool.cache_full_blocks(request, [engine.pool.blocks[block]], 0, 1, 32, 0)
    with pytest.raises(WrongKV) if read_only else contextlib.nullcontext():
        assert engine.serve(tokens) == 32


def test_a_common_prefix_that_is_not_shared_is_noticed():
    engine = ShadowEngine(Layout(WINDOWED))
    for seed in (1, 2):
        engine.add(text(40) + text(40, seed), max_tokens=5)
    engine.run(2)
    check_common_prefix(engine.scheduler, Claim(num_common_prefix_blocks=[1, 0]))
    with pytest.raises(FalseCommonPrefix):
        check_common_prefix(engine.scheduler, Claim(num_common_prefix_blocks=[2, 0]))


def test_router_notices_a_removal_that_is_not_published():
    engine = ShadowEngine(Layout(WINDOWED, kv_events=True))
    engine.serve(text(100))
    engine.evict_every_fifth(0)
    engine.manager.take_events()
    with pytest.raises(FalseEvent, match="is not cached"):
        engine.router.check()


def test_router_notices_a_removal_of_what_was_never_announced():
    engine = ShadowEngine(Layout(WINDOWED, kv_events=True))
    engine.serve(text(100))
    engine.router.copies.clear()
    engine.evict_every_fifth(0)
    with pytest.raises(FalseEvent, match="never announced"):
        engine.router.check()


def test_router_notices_a_key_at_which_no_hit_can_end():
    groups = Group("full", 32), Group("swa", 16, 64)
    engine = ShadowEngine(Layout(groups, kv_events=True))
    request = engine.add(text(50), max_tokens=5)
    engine.run(1)
    block = engine.manager.get_blocks("0").blocks[0][1]
    engine.pool.cache_partial_block(request, block, 48, 0, 32)
    with pytest.raises(FalseEvent, match="no hit can end"):
        engine.router.check()


def test_a_leaked_block_is_noticed():
    engine = ShadowEngine(Layout(WINDOWED))
    engine.pool.get_new_blocks(1)
    with pytest.raises(Leak):
        engine.serve(text(50))


@pytest.mark.parametrize("reserves", [True, False])
def test_a_request_that_waits_or_preempts_itself_for_ever_is_noticed(reserves):
    engine = ShadowEngine(Layout(WINDOWED[:1], num_blocks=3, max_batched_tokens=32))
    engine.scheduler.scheduler_reserve_full_isl = reserves
    with pytest.raises(Stalled):
        engine.serve(text(100))


@pytest.mark.parametrize(
    "kinds, settings",
    [
        (set(), {}),
        ({"unfinished"}, {"num_blocks": 3}),
        ({"split"}, {"chunked_prefill": True, "max_batched_tokens": 99}),
        ({"split", "slower"}, {"chunked_prefill": True, "max_batched_tokens": 20}),
    ],
)
def test_the_comparison_notices_a_worse_run(kinds, settings):
    script = [("add", {"prompt": text(100), "max_tokens": 20})]
    scenario = Scenario(Layout(WINDOWED, chunked_prefill=False), script=script)
    good = outcomes.run(scenario)
    other = outcomes.run(outcomes.with_layout(scenario, **settings))
    assert outcomes.beside_stock(scenario, other, good).keys() == kinds
    assert bool(outcomes.first_difference(other, good)) == bool(kinds)
