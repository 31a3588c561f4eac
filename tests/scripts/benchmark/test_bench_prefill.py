"""The parts `prefill` and `offload`, with the tree under test on both sides."""

import pytest
from in_process import LAYOUT, SIDES, chosen_tree  # noqa: F401

from benchmark import cli, prefill
from benchmark.plans import Plans
from kvpatch.traffic.calls import Call, Workload
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.yardsticks import Score

# Three prompts of ten pages and 40 tokens, each sent twice in turn.
CALLS = [Call(((token, 680),), (9, 4), token) for token in (1, 2, 3)]
RESENDS = Workload("resend", tuple(CALLS * 2))


def measure(pool, cache=None, **settings):
    case = prefill.Case(RESENDS, "mine", LAYOUT, pool, **settings)
    (row,) = prefill.measure(SIDES, [case], cache)
    return row


def test_total_prefill_stands_beside_the_plain_cache_and_the_median():
    # The roomy pool's share of 5% holds all three prompts' ends.
    tight, roomy = measure(1792), measure(16384)
    assert (tight.blocks, roomy.least_tokens) == (28, 3 * 681)
    assert tight.scores["stock"].prefill_tokens > tight.scores["plain"].prefill_tokens
    assert roomy.scores["plain"].prefill_ratio == 1
    assert roomy.scores["stock"].prefill_tokens == 3 * (680 + 40)
    assert roomy.scores["patched"].prefill_tokens == 3 * (680 + 8)
    (table,) = prefill.tables([tight, roomy])
    assert table.rows[1][-3:] == ("1.06 (39)", "1.01 (7)", "1.00 / 1.00")


@pytest.mark.parametrize("with_unit, ratio", [(50, 2), (400, 0.5)])
def test_a_unit_is_judged_against_the_better_of_stocks_settings(with_unit, ratio):
    tokens = {
        "stock": 200,
        "stock-unit": with_unit,
        "patched-no-unit": 200,
        "patched": 100,
    }
    scores = {name: Score(count, 1, 0) for name, count in tokens.items()}
    row = prefill.Row("chat", "mine", 1, 0, 1, 1, 1, 1, 1, scores, {})
    assert row.against_stock() == [1, ratio]


def test_a_tier_brings_back_what_a_short_pool_has_lost():
    row = measure(1792, tier_tokens=32768)
    assert row.scores["stock"].prefill_tokens == 3 * (680 + 40)
    assert row.scores["patched"].prefill_tokens == 3 * (680 + 8)
    stored, loaded = row.copies["stock"]
    assert 0 < loaded <= stored


def test_company_and_a_tier_get_tables_of_their_own():
    rows = [measure(8192, **x) for x in ({}, {"in_flight": 3}, {"tier_tokens": 8192})]
    assert rows[1].mean_in_flight > 1
    names = [table.name for table in prefill.tables(rows)]
    assert names == ["prefill", "in-flight", "offload"]


def test_only_stocks_outcomes_are_kept(tmp_path):
    first = measure(8192, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert measure(8192, tmp_path) == first


@pytest.mark.parametrize("pool, tier", [(10**12, 0), (8192, 64)])
def test_a_size_that_cannot_work_is_refused(pool, tier):
    with pytest.raises(
        BadInput, match=f"of {tier or pool:,} tokens.*limit is 4,194,304"
    ):
        measure(pool, tier_tokens=tier)


def test_a_conversation_that_outgrows_the_smallest_pool_is_left_out():
    long = Call(((7, 5000),), (9, 1), 1)
    kept = prefill.fitting(Workload("any", (*CALLS, long)), 4000)
    assert kept.calls == tuple(CALLS[1:])


def plans(*arguments):
    return Plans(cli.parser().parse_args(arguments), dense=False)


def test_by_default_three_layouts_run_in_four_pools_and_in_one_with_company():
    cases = plans().cases()
    assert [(case.pool_tokens // 1000, case.in_flight) for case in cases[:5]] == [
        *((pool, 1) for pool in (100, 200, 400, 800)),
        (400, 16),
    ]
    assert [case.name for case in cases[::5]] == ["qwen", "dflash", "gemma"]


def test_a_pool_is_given_in_tokens_or_in_bytes():
    layout = f"full block=64 count=2; block_bytes={1 << 20}"
    cases = plans("--layout", layout, "--pool-size", "50k,1GiB").cases()
    assert [case.pool_tokens for case in cases] == [1024 // 2 * 64, 50_000] * 2
    with pytest.raises(BadInput, match="a --pool-size in GiB needs block_bytes"):
        plans("--pool-size", "1GiB").cases()


def test_each_pool_runs_with_each_tier():
    sizes = "--pool-size", "100k,200k", "--tier-size", "1M"
    cases = plans("--layout", "qwen", *sizes).tiers()
    assert [(case.pool_tokens, case.tier_tokens) for case in cases] == [
        (100_000, 1_000_000),
        (200_000, 1_000_000),
    ]


@pytest.mark.parametrize("flag", ["--blocks", "--in-flight"])
def test_a_huge_number_is_refused_with_the_limit(flag, capsys):
    with pytest.raises(SystemExit):
        cli.parser().parse_args([flag, "9" * 5000])
    assert "the limit is" in capsys.readouterr().err
