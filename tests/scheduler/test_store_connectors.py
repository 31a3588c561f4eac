"""The real Mooncake and simple_kv_offload logic on fine-grained layouts."""

import random
from dataclasses import replace

import pytest
import store_connectors as connectors
from shadow_engine import text
from shadow_transfers import TransferEngine

from kvpatch.sim import Group, Layout, Simulator, hybrid
from kvpatch.sim.capabilities import has_field, interface
from kvpatch.sim.connectors import simple_offload

UNIT = 4
LENGTH = 160
OFFLOADS_PARTIAL_BLOCKS = has_field(
    interface().KVCacheConfig, "cache_hit_alignment_tokens"
)
WINDOWS = {
    "full+swa": (Group("full", 32), Group("swa", 32, 40)),
    "small swa page": (Group("full", 32), Group("swa", 8, 20)),
    "large swa page": (Group("mla", 16), Group("swa", 32, 40)),
    "two windows": (Group("full", 16), Group("swa", 16, 10), Group("swa", 32, 50)),
    "mamba+swa": hybrid(32, "swa", 40),
}
LAYOUTS = {**WINDOWS, "mamba+dflash": hybrid(32, "dflash", 40)}


def mooncake(layout):
    simulator = Simulator(layout)
    hashes = simulator.request(text(LENGTH)).block_hashes
    return connectors.MooncakeIndex(simulator.scheduler, hashes)


def pages_read(groups, hit):
    """The keys, were the prefix saved at `hit`, of the pages that resuming reads."""
    keys = set()
    for index, group in enumerate(groups):
        reach = (
            1 if group.kind == "mamba" else group.window - 1 if group.window else hit
        )
        for position in range(max(hit - reach, 0), hit):
            keys.add((index, min((position // group.page + 1) * group.page, hit)))
    return keys


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("unit", [None, UNIT])
def test_mooncake_is_fine_grained_only_with_a_unit(name, unit):
    assert mooncake(Layout(LAYOUTS[name], unit)).is_fine_grained == bool(unit)


@pytest.mark.parametrize("name", WINDOWS)
def test_mooncake_loads_stored_pages_that_cover_the_hit(name):
    groups = WINDOWS[name]
    index = mooncake(Layout(groups, UNIT))
    needs = {hit: pages_read(groups, hit) for hit in range(0, LENGTH, UNIT)}
    rng = random.Random(0)
    hits = set()
    for _ in range(300):
        saved = set().union(*rng.sample(list(needs.values()), 4))
        stored = {key for key in sorted(saved) if rng.random() < 0.95}
        length = rng.randint(1, LENGTH)
        hit, loaded = index.lookup(length, stored)
        assert loaded <= stored
        assert {(group, min(end, hit)) for group, end in loaded} == needs[hit]
        assert all(end == hit for g, end in loaded if groups[g].kind == "mamba")
        exact = max(h for h, keys in needs.items() if h < length and keys <= stored)
        assert exact <= hit < length
        hits.add(hit)
    assert any(hit % groups[-1].page for hit in hits)


@pytest.mark.parametrize("name", ["full+swa", "small swa page", "large swa page"])
def test_mooncake_saves_the_same_whole_pages_with_a_unit(name):
    coarse, fine = (mooncake(Layout(WINDOWS[name], unit)) for unit in (None, UNIT))
    for length in range(33, LENGTH):
        stored = fine.saved(length)
        assert stored == coarse.saved(length)
        assert fine.lookup(length, stored)[0] >= (length - 1) // 32 * 32


def offload_engine(layout):
    return TransferEngine(layout, **simple_offload(2000))


def loadable(layout, tokens):
    """At first, simple offload stored and loaded whole scheduler blocks only."""
    grain = UNIT if OFFLOADS_PARTIAL_BLOCKS else layout.scheduler_block
    return tokens - tokens % grain


def offloaded_hit(layout, length, extra):
    engine = offload_engine(layout)
    engine.serve(text(length), max_tokens=3)
    engine.evict_free()
    return engine.serve(text(length) + text(extra, seed=1))


@pytest.mark.parametrize("name", LAYOUTS)
def test_offloaded_prompt_hits_at_its_last_boundary(name):
    layout = Layout(LAYOUTS[name], UNIT, num_blocks=200)
    for length in (63, 64, 65, 99, 100, 101):
        for extra in (0, 30):
            least = loadable(layout, length - 1)
            if not OFFLOADS_PARTIAL_BLOCKS and layout.has_mamba:
                # There a Mamba state exists at some of those boundaries only.
                least = offloaded_hit(replace(layout, unit=None), length, extra)
            assert least <= offloaded_hit(layout, length, extra) <= length


@pytest.mark.parametrize("name", WINDOWS)
def test_offload_extends_a_local_hit_that_ends_inside_a_page(name):
    engine = offload_engine(Layout(WINDOWS[name], UNIT, num_blocks=200))
    engine.serve(text(70))
    local = {block.block_id for block in engine.pool.blocks if block.block_hash}
    engine.serve(text(110), max_tokens=3)
    cached = {block.block_id for block in engine.pool.blocks if block.block_hash}
    engine.pool.evict_blocks(cached - local)
    assert engine.serve(text(110)) == loadable(engine.layout, 109)
    assert engine.worker.transfers.num_loads


def test_offload_stores_no_page_that_is_still_being_filled():
    """The prompt's last page reuses the block of a page that left the window."""
    groups = Group("full", 32), Group("swa", 4, 4)
    engine = offload_engine(Layout(groups, UNIT, num_blocks=200, max_batched_tokens=32))
    _, chat = engine.chat(text(63), 6)
    engine.serve(chat, max_tokens=3)
    engine.evict_free()
    assert engine.serve(chat) == loadable(engine.layout, 68)


@pytest.mark.patch("simple-offload-resume-points")
def test_offload_hits_a_mamba_stop_inside_a_block_that_the_prompt_fills():
    simulator = Simulator(Layout(hybrid(128, "dflash", 200), 16), **simple_offload(500))
    lesson, prompt = text(386, seed=1), text(386, seed=2)
    for tokens in (lesson, lesson[:-4] + text(40, seed=3), prompt, text(1)):
        simulator.serve(tokens)
    assert simulator.scheduler.reset_prefix_cache()
    assert simulator.serve(prompt[:-4] + text(40, seed=3)) == 320
