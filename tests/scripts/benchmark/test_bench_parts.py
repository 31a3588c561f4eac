"""Each part on small inputs, with the tree under test on both sides."""

import importlib
from concurrent.futures import Future
from dataclasses import replace

import pytest

from benchmark import cost, driver, hit_tables, hits, layouts, lookup, pool
from benchmark.sides import Sides
from kvpatch.traffic.calls import Call, Workload
from kvpatch.traffic.files import BadInput
from rig import overlay

_, LAYOUT = layouts.load("full page=64; swa page=64 window=128; unit=16")
# Three prompts of ten pages and 40 tokens, each sent twice in turn.
PROMPTS = [Call(((token, 680),), (9, 4)) for token in (1, 2, 3)]
RESENDS = Workload("resend", tuple(PROMPTS * 2))


class InProcess:
    def call(self, function, *args):
        module, name = function.split(".")
        return getattr(importlib.import_module(f"benchmark.{module}"), name)(*args)

    def submit(self, function, *args):
        future = Future()
        future.set_result(self.call(function, *args))
        return future


SIDES = Sides(InProcess(), InProcess())


@pytest.fixture(autouse=True)
def chosen_tree(monkeypatch, tree):
    monkeypatch.setenv(overlay.TREE_VARIABLE, str(tree))


def sweep(pools, cache=None):
    (rows,) = hits.measure(SIDES, [hits.Sweep(RESENDS, "mine", LAYOUT, pools)], cache)
    return rows


def test_a_sweep_runs_from_no_hit_to_within_a_unit():
    tight, roomy = sweep(2)
    assert set(tight.hit_tokens.values()) == {0}
    assert roomy.excess("patched") == 679 - 672
    assert roomy.excess("patched-no-unit") == 679 - 640
    largest, losses = hit_tables.tables([[tight, roomy]], every_pool=False)
    assert largest.rows[0][-2:] == ("39", "7")
    assert "in 0 of 2 pools" in losses.caption


def test_cached_hits_equal_replayed_ones(tmp_path):
    first = sweep(2, tmp_path)
    assert len(list(tmp_path.iterdir())) == 4
    assert sweep(2, tmp_path) == first


def test_a_pool_that_would_not_start_is_refused():
    with pytest.raises(BadInput, match=r"--blocks 5: resend on mine needs \d+ or more"):
        sweep([5])


def test_the_pool_needed_holds_the_full_pages_of_every_prompt():
    (row,) = pool.measure(SIDES, {"mine": LAYOUT}, [RESENDS])
    assert 3 * 10 < row.blocks["stock"] < 3 * 2 * 11


def test_a_full_pool_has_a_key_for_nearly_every_block():
    layout = replace(hits.fitted(LAYOUT, RESENDS), unit=None, num_blocks=200)
    filled = driver.Driver(layout, full_pool=True)
    assert len(filled.pool.cached_block_hash_to_block) > 190
    assert not filled.hits


def test_costs_are_counted_for_each_variant(monkeypatch):
    monkeypatch.setattr(cost, "batches_of", lambda name: [PROMPTS, PROMPTS])
    (row,) = cost.measure(SIDES, {"mine": LAYOUT}, ["resend"], 2, full_pool=False)
    assert list(row.costs) == ["stock", "patched-no-unit", "patched"]
    assert row.costs["patched"].keys > row.costs["patched-no-unit"].keys >= 3 * 10
    assert [table.name for table in cost.tables([row])] == ["cost", "cost-unit"]


def test_the_calls_of_a_lookup_grow_no_faster_than_the_prompt():
    (rows,) = lookup.measure(SIDES, {"mine": LAYOUT}, (40_000, 160_000))
    found = {(r.case, r.prompt_tokens): r for r in rows if r.variant == "patched"}
    assert found["resend", 40_000].hit_tokens == 40_000 - 16
    assert found["branch", 40_000].hit_tokens == found["new", 40_000].hit_tokens == 0
    for case in ("resend", "branch", "new"):
        assert found[case, 160_000].calls <= 4.1 * found[case, 40_000].calls
    assert len(lookup.table(rows).rows) == 3
