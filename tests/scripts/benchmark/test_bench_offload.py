"""The part `offload`, with the tree under test on both sides."""

import pytest
from test_bench_parts import LAYOUT, SIDES, chosen_tree  # noqa: F401
from test_bench_prefill import RESENDS

from benchmark import cli, offload
from benchmark.plans import Plans
from kvpatch.traffic.files import BadInput


def measure(tier, cache=None):
    case = offload.Case(RESENDS, "mine", LAYOUT, 1792, tier)
    (row,) = offload.measure(SIDES, [case], cache)
    return row


def test_a_tier_brings_back_what_a_short_pool_has_lost():
    row = measure(32768)
    stock, patched = row.outcomes["stock"], row.outcomes["patched"]
    assert stock.score.prefill_tokens == 3 * (680 + 40)
    assert 0 < stock.blocks_loaded <= stock.blocks_stored
    assert patched.score == row.outcomes["gpu-pool"].score
    assert row.outcomes["gpu-pool"].blocks_stored == 0
    prefills, copies = offload.tables([row])
    assert prefills.rows[0][-3:] == ("1.01 (7)", "1.01 (7)", "0.956 / 0.956 / 1.000")
    assert copies.rows[0][4] == f"{stock.blocks_stored} / {stock.blocks_loaded}"


def test_only_the_outcome_of_stock_is_kept(tmp_path):
    first = measure(8192, tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    assert measure(8192, tmp_path) == first


def test_a_tier_that_holds_no_prompt_is_refused():
    with pytest.raises(BadInput, match="tier of 64 tokens"):
        measure(64)


def sizes(*arguments):
    args = cli.parser().parse_args(["--layout", "qwen", *arguments])
    return [(c.pool_tokens, c.tier_tokens) for c in Plans(args, dense=False).tiers()]


def test_each_pool_runs_with_each_tier():
    assert sizes() == [(500_000, 2_000_000), (500_000, 4_000_000)]
    assert sizes("--pool-size", "100k,200k", "--tier-size", "1M") == [
        (100_000, 1_000_000),
        (200_000, 1_000_000),
    ]
    with pytest.raises(BadInput, match="a --tier-size in GiB needs block_bytes"):
        sizes("--tier-size", "40GiB")
