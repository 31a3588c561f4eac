"""Models that can't be split anywhere, or whose computed KV is not all causal."""

import pytest
from shadow_connector import Offer, OffloadConnector, PrefillConnector
from shadow_engine import ShadowEngine, image, text

from kvpatch.sim import Group, Layout, Simulator


def unchunked(**settings):
    """Full attention and GDN, which exports its checkpoints on CUDA."""
    return Layout(
        (Group("full", 528), Group("mamba", 528)),
        mamba_checkpoints=True,
        checkpoint_alignment=16,
        chunked_prefill=False,
        max_model_len=8192,
        **settings,
    )


@pytest.mark.patch("reuse-reply")
@pytest.mark.parametrize("scheduler", ["prefix_lm", "plain"])
def test_without_chunked_prefill_no_prompt_is_split(scheduler):
    simulator, split = Simulator(unchunked(scheduler=scheduler)), []
    for length in range(1057, 1585):
        sampling = {"extra_args": {"prefix_lm_len": 1000}}
        simulator.add([length] * length, sampling=sampling)
        if simulator.step().total_num_scheduled_tokens < length:
            split.append(length)
        simulator.drain()
    assert split == []


def test_without_chunked_prefill_a_prompt_with_an_image_runs():
    engine = ShadowEngine(unchunked(encoder_budget=1024))
    prompt = text(100) + image(256) + text(744, seed=1)
    assert len(engine.chat(prompt, 3)[1]) == 1103


@pytest.mark.patch("reuse-reply")
@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("retention", [0, None])
def test_a_canvas_that_was_never_committed_is_not_cached(retention, async_scheduling):
    layout = Layout(
        (Group("full", 32), Group("swa", 16, 1024)),
        retention=retention,
        async_scheduling=async_scheduling,
        scheduler="diffusion",
        spec_tokens=256,
    )
    engine = ShadowEngine(layout)
    read = engine.add(text(2000), 256, diffusion_read_only=True, diffusion_max_steps=1)
    engine.drain()
    assert read.num_tokens == 2256
    assert engine.lookup([*read.all_token_ids, *text(10, seed=1)]) == 1984


@pytest.mark.parametrize("defer_block_free", [False, True])
def test_a_copys_source_is_no_common_prefix(defer_block_free):
    """The engine checks at each step what cascade attention would be told."""
    groups = Group("full", 128), Group("swa", 128, 1024)
    engine = ShadowEngine(Layout(groups, 16, async_scheduling=True))
    engine.scheduler.defer_block_free = defer_block_free
    engine.add(text(1008), max_tokens=20)
    engine.run(3)
    hits = engine.burst([text(1008) + text(200, seed=i) for i in range(1, 8)], 5)
    assert min(hits) >= 992


@pytest.mark.patch("resume-points")
@pytest.mark.parametrize("is_async", [False, True])
def test_no_state_is_keyed_on_a_step_that_drafts_pad(is_async):
    """The load ends at 111, and the padded step runs past Mamba's block."""
    groups = Group("full", 16), Group("mamba", 128)
    layout = Layout(groups, spec_tokens=17, chunked_prefill=False)
    engine = ShadowEngine(layout, PrefillConnector if is_async else OffloadConnector)
    engine.add(text(112), offer=Offer(111, is_async))
    engine.drain()
    assert engine.serve(text(112) + text(50, seed=3)) < 112
