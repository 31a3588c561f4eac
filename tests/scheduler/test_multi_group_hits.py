"""Hits across several KV-cache groups, against a brute-force oracle."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings, strategies
from shadow_engine import ShadowEngine, text

from kvpatch.sim import Group, Layout

UNIT = 2
LENGTH = 75


def keys_by_page(engine, index, hashes):
    """Page -> the positions on the text at which group `index` has a key."""
    span = engine.layout.span(engine.layout.groups[index])
    keys = {}
    for position in range(UNIT, len(hashes) * UNIT + 1, UNIT):
        if engine.pool.get_cached_block(hashes[position // UNIT - 1], [index]):
            keys.setdefault((position - 1) // span, set()).add(position)
    return keys


def can_resume(group, keys, position):
    if group.kind == "mamba":
        return position in keys.get((position - 1) // group.page, ())
    first = max(position - group.window + 1, 0) if group.window else 0
    return all(
        token < max(keys.get(token // group.page, [0]))
        for token in range(first, position)
    )


def oracle(engine, request):
    """The longest position at which every group has what it would read."""
    groups = engine.layout.groups
    hashes = request.block_hashes
    # With an index of branches, a block keyed past the request's end serves it too.
    if not engine.layout.has_mamba or hasattr(engine.manager, "retention_policy"):
        hashes = engine.request(text(LENGTH)).block_hashes
    keys = [keys_by_page(engine, i, hashes) for i in range(len(groups))]
    return max(
        position
        for position in range(0, request.num_tokens, UNIT)
        if not position or all(map(can_resume, groups, keys, [position] * len(groups)))
    )


@settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(strategies.randoms(use_true_random=True))
def test_hit_equals_the_oracles_under_random_eviction(rng):
    pages = rng.sample([2, 4, 8, 16], 3)
    groups = [Group(rng.choice(["full", "mla"]), page) for page in pages]
    del groups[rng.randint(1, 3) :]
    sparse = [Group("mamba", 8), Group("swa", rng.choice([4, 8]), rng.randint(2, 20))]
    groups += rng.sample(sparse, rng.randint(1, 2))
    rng.shuffle(groups)
    layout = Layout(tuple(groups), UNIT, retention=None, num_blocks=600)
    engine = ShadowEngine(replace(layout, max_batched_tokens=16))
    for _ in range(3):
        engine.serve(text(rng.randint(1, LENGTH)))
    cached = [block.block_id for block in engine.pool.blocks if block.block_hash]
    engine.pool.evict_blocks(
        set(rng.sample(cached, min(rng.randint(0, 6), len(cached))))
    )

    name = engine.add(text(rng.randint(1, LENGTH))).request_id
    expected = oracle(engine, engine.requests[name])
    engine.drain()
    assert engine.hits[name] == expected


DENSE = Group("full", 8), Group("mla", 16)
ORDERS = [
    order
    for groups in ((*DENSE, Group("swa", 8, 8)), (DENSE[1], Group("swa", 8, 8)))
    for order in itertools.permutations(groups)
]


@pytest.mark.parametrize("groups", ORDERS)
def test_every_full_and_mla_group_is_cut_to_the_hit(groups):
    """Wherever an MLA group stands, it counts as full attention."""
    engine = ShadowEngine(Layout(groups, retention=None))
    name = engine.add(text(70), max_tokens=2).request_id
    engine.step()
    window = engine.worker.seqs[name].tables[groups.index(Group("swa", 8, 8))]
    engine.drain()
    engine.pool.evict_blocks(set(window[4:]))

    request = engine.add(text(70))
    blocks, hit, junction = engine.manager.get_computed_blocks(request)
    assert (hit, junction) == (32, 64)
    assert [len(b) for b in blocks.blocks] == [32 // group.page for group in groups]
    engine.drain()


@pytest.mark.parametrize("groups", ORDERS)
def test_full_and_mla_groups_are_looked_up_first_and_once(groups, monkeypatch):
    engine = ShadowEngine(Layout(groups, retention=None))
    engine.serve(text(40))
    request = engine.add(text(70))
    probes = []
    lookup = engine.pool.get_cached_block

    def record(block_hash, group_ids):
        probes.append((groups[group_ids[0]], block_hash))
        return lookup(block_hash, group_ids)

    monkeypatch.setattr(engine.pool, "get_cached_block", record)
    assert engine.manager.get_computed_blocks(request)[1] == 32
    dense = [probe for probe in probes if probe[0] in DENSE]
    assert probes[: len(dense)] == dense
    assert len(set(dense)) == len(dense)
    if len(groups) == 2:  # One pass settles a simple hybrid.
        assert len(set(probes)) == len(probes)
