"""A share of the search for traffic that loses to stock, and how it judges."""

import json

import pytest
from test_bench_run import bench

from benchmark import search, shapes


def searched(tmp_path, tree, part, first, count):
    done = bench(
        *("--part", part, "--first-seed", first, "--seeds", count),
        *("--tree", tree, "--no-cache", "--out", tmp_path),
    )
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "results.json").read_text())[part]
    assert [row["seed"] for row in rows] == list(range(first, first + count))
    return [search.Row(**row) for row in rows]


def test_the_policy_does_not_lose_to_stock(tmp_path, tree):
    rows = searched(tmp_path, tree, "search", 0, 6)
    assert not search.loses(rows), rows


@pytest.mark.slow
def test_the_tier_does_not_lose_to_stock(tmp_path, tree):
    rows = searched(tmp_path, tree, "tier-search", 0, 2)
    assert max(row.ratio for row in rows) <= 1.02, rows


@pytest.mark.parametrize(
    ("ratios", "loses"),
    [
        ([0.9] * 95 + [1.1] * 5, False),
        ([0.9] * 99 + [1.11], True),
        ([0.9] * 94 + [1.03] * 6, True),
        ([0.97] * 100, True),
    ],
)
def test_each_limit_is_enforced(ratios, loses):
    rows = [search.Row(0, "chats", 100, 0, None, 1, ratio) for ratio in ratios]
    assert search.loses(rows) == loses


def test_a_seed_always_gives_the_same_traffic():
    first, again, other = (shapes.trial(seed) for seed in (1, 1, 2))
    assert first.workload.calls == again.workload.calls != other.workload.calls
    assert first.layout == again.layout
