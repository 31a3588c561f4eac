"""How long hits are with a unit set. The shadow worker checks their contents."""

from dataclasses import replace

import pytest
from shadow_engine import ShadowEngine, dropped_tokens, text
from vllm.v1.core.kv_cache_utils import get_group_id

from kvpatch.sim import Group, Layout, hybrid, min_blocks, traits

GEMMA = Group("full", 128), Group("swa", 128, 1024)
REPORTS = {
    "vllm issue 53786": (hybrid(1648, "dflash"), 16, 6000, 0, 5984),
    "vllm PR 54319": (hybrid(816), 16, 6000, 0, 5984),
    "local-inference-lab PR 646": (
        (Group("full", 2048), Group("mamba", 256), Group("dflash", 2048, 2048)),
        256,
        52_445,
        0,
        52_224,
    ),
    "GLM-5.3 recipe": (
        (Group("full", 4608), Group("mamba", 4608), Group("dflash", 2304, 2048)),
        128,
        36_864,
        0,
        36_736,
    ),
    "Qwen3.8 deployment": (hybrid(448, "dflash"), 16, 1500, 120, 1488),
}
LAYOUTS = {
    "full+swa": Layout((Group("full", 32), Group("swa", 32, 40)), 4),
    "small swa page": Layout((Group("full", 32), Group("swa", 8, 40)), 4),
    "large swa page": Layout((Group("mla", 16), Group("swa", 32, 40)), 4),
    "mamba+swa": Layout(hybrid(32, "swa", 40), 4),
    "mamba+dflash": Layout(hybrid(32, "dflash", 40), 4, spec_tokens=3),
    "async": Layout(hybrid(32, "dflash", 40), 4, spec_tokens=3, async_scheduling=True),
    "exported checkpoints": Layout(hybrid(32, "swa", 40), 4, mamba_checkpoints=True),
    "dcp": Layout(hybrid(16, "swa", 40), 4, dcp=2),
    "eagle": Layout(
        (Group("full", 32), Group("swa", 32, 40, draft=True)),
        4,
        spec_tokens=2,
        lookahead=1,
    ),
    "mamba+eagle": Layout(
        (*hybrid(32)[:2], Group("swa", 8, 40, draft=True)),
        4,
        spec_tokens=2,
        lookahead=1,
    ),
}
if not traits.dcp_beside_window:
    del LAYOUTS["dcp"]


@pytest.mark.parametrize("report", REPORTS)
def test_public_report_gets_its_hit(report):
    groups, unit, length, extra, hit = REPORTS[report]
    engine = ShadowEngine(Layout(groups, unit))
    engine.serve(text(length))
    hit -= dropped_tokens(engine.layout)
    assert engine.serve(text(length) + text(extra, seed=1)) == hit


@pytest.mark.parametrize(
    "name, retention",
    [
        (name, retention)
        for name, layout in LAYOUTS.items()
        for retention in (0, None, 64)
        if traits.mamba_intervals or not (retention and layout.has_mamba)
    ],
)
def test_hit_is_within_one_unit_of_the_earlier_prompt(name, retention):
    layout = replace(LAYOUTS[name], retention=retention, num_blocks=200)
    slack = layout.unit + dropped_tokens(layout)
    for multiple in (4, 32, 40, 80, 100, 128, 160):
        for length in (multiple - 1, multiple, multiple + 1):
            for extra in (0, 1, 70):
                engine = ShadowEngine(layout)
                engine.serve(text(length), max_tokens=40)
                hit = engine.serve(text(length) + text(extra, seed=1))
                assert length - slack <= hit <= length, (length, extra)


@pytest.mark.parametrize("groups", [GEMMA, hybrid(816), hybrid(816, "dflash")])
def test_parallel_samples_of_a_cached_prompt_start_in_one_step(groups):
    engine = ShadowEngine(Layout(groups, 16))
    engine.serve(text(6000))
    names = [engine.add(text(6000), max_tokens=4).request_id for _ in range(8)]
    engine.drain()
    hit = 5984 - dropped_tokens(engine.layout)
    assert {engine.hits[name] for name in names} == {hit}
    assert len({engine.admitted_at[name] for name in names}) == 1


@pytest.mark.parametrize("retention", [0, None])
@pytest.mark.parametrize("name", ["full+swa", "small swa page", "eagle"])
def test_a_cold_burst_shares_what_it_would_without_a_unit(name, retention):
    layout = replace(LAYOUTS[name], retention=retention)
    prompts = [text(300) + text(20, seed=i) for i in range(1, 5)]
    floor = ShadowEngine(replace(layout, unit=None)).burst(prompts)
    hits = ShadowEngine(layout).burst(prompts)
    assert floor[-1] >= 224
    assert all(hit >= least for hit, least in zip(hits, floor, strict=True))


def test_a_fork_keeps_the_block_aligned_hit():
    engine = ShadowEngine(Layout((Group("full", 256), Group("swa", 64, 128)), 16))
    engine.serve(text(1000))
    assert engine.serve(text(900) + text(100, seed=1)) >= 768


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("others", [hybrid(32)[:1], hybrid(32)[:2]])
def test_a_lost_partial_page_falls_back_to_the_block_aligned_hit(others, lookahead):
    """Whichever group loses its last page, the hit is that without a unit."""
    window = Group("swa", 32, 40, draft=bool(lookahead))
    layout = Layout((*others, window), 4, spec_tokens=lookahead, lookahead=lookahead)
    coarse = ShadowEngine(replace(layout, unit=None))
    coarse.serve(text(158))
    floor = coarse.serve(text(158))
    assert floor
    for index, group in enumerate(layout.groups):
        engine = ShadowEngine(layout)
        engine.serve(text(158))
        partial = {
            block.block_id
            for block in engine.pool.blocks
            if block.block_hash
            and get_group_id(block.block_hash) == index
            and block.block_hash_num_tokens % group.page
        }
        assert partial
        engine.pool.evict_blocks(partial)
        assert engine.serve(text(158)) >= floor, group


def test_a_system_prompt_is_kept_on_mambas_grid():
    groups = Group("full", 2304), Group("mamba", 2304), Group("swa", 1152, 2048)
    engine = ShadowEngine(Layout(groups, 128))
    hits = [engine.serve(text(6000) + text(3000, seed=i)) for i in range(1, 6)]
    assert min(hits[2:]) >= 4608


@pytest.mark.parametrize("unit", [None, 16])
def test_interleaved_chats_fit_a_small_pool(unit):
    """vLLM issue 48435: dense retention takes this from 97.5% to nothing."""
    engine = ShadowEngine(Layout((GEMMA[0], *[GEMMA[1]] * 5), unit, num_blocks=1500))
    chats = [engine.chat(text(8000, seed), 50)[1] for seed in range(8)]
    hits = tokens = 0
    for turn in range(1, 4):
        for i, chat in enumerate(chats):
            prompt = chat + text(50, seed=100 * turn + i)
            hit, chats[i] = engine.chat(prompt, 50)
            hits, tokens = hits + hit, tokens + len(prompt)
    assert hits / tokens >= 0.975


@pytest.mark.parametrize(
    "groups",
    [
        (Group("full", 384), Group("mamba", 6144), Group("swa", 768, 768)),
        (Group("full", 32), Group("swa", 16, 64)),
        (Group("full", 16), Group("mamba", 64), Group("dflash", 32, 64)),
        (Group("full", 32), Group("mamba", 64), Group("swa", 64, 64)),
    ],
)
def test_hits_stay_block_aligned_without_a_unit(groups):
    layout = Layout(groups)
    engine = ShadowEngine(layout)
    length = 3 * layout.scheduler_block - 1
    engine.serve(text(length))
    assert engine.serve(text(length)) == 2 * layout.scheduler_block
    assert not engine.worker.num_copies


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_request_that_fits_cold_also_runs_warm(name):
    layout = replace(LAYOUTS[name], max_model_len=124, max_batched_tokens=128)
    engine = ShadowEngine(replace(layout, num_blocks=min_blocks(layout)))
    assert engine.serve(text(119)) == 0
    # With no room for the copy the hit is whole pages, of which EAGLE may drop one.
    assert engine.serve(text(119)) >= (64 if dropped_tokens(layout) else 96)


def test_twin_continuations_copy_only_written_pages():
    engine = ShadowEngine(Layout((Group("full", 816), Group("mamba", 816)), 16))
    engine.serve(text(6000))
    # A prompt is keyed below its last token. 0.28.0 and unit blocks key its end too.
    first_hit = 5984 if traits.lookahead_hashes and not traits.unit_blocks else 6000
    assert min(engine.burst([text(9000)] * 2)) == first_hit
