"""The parts `prefill` and `uptime`, with the tree under test on both sides."""

import pytest
from test_bench_parts import LAYOUT, PROMPTS, SIDES, chosen_tree  # noqa: F401

from benchmark import cli, layouts, prefill, uptime
from benchmark.plans import Plans
from kvpatch.traffic.calls import Call, Workload
from kvpatch.traffic.files import BadInput

CALLS = [Call(call.prompt, call.reply, n) for n, call in enumerate(PROMPTS)]
RESENDS = Workload("resend", tuple(CALLS * 2))


def measure(pools, in_flight=1):
    case = prefill.Case(RESENDS, "mine", LAYOUT, pools, in_flight)
    (rows,) = prefill.measure(SIDES, [case], None)
    return rows


def test_total_prefill_stands_beside_the_plain_cache_and_the_median():
    tight, roomy = measure([1792, 8192])
    assert (tight.blocks, roomy.least_tokens) == (28, 3 * 681)
    assert tight.scores["stock"].prefill_tokens > tight.scores["plain"].prefill_tokens
    assert roomy.scores["plain"].prefill_ratio == 1
    assert roomy.scores["stock"].prefill_tokens == 3 * (680 + 40)
    assert roomy.scores["patched"].prefill_tokens == 3 * (680 + 8)
    assert roomy.best_setting == "unit 16"
    (table,) = prefill.tables([tight, roomy])
    assert table.rows[1][-3:] == ("1.06 (39)", "1.01 (7)", "1.000 / 0.956")


def test_requests_in_flight_get_a_table_of_their_own():
    rows = measure([8192]) + measure([8192], in_flight=3)
    assert rows[1].mean_in_flight > 1
    assert [table.name for table in prefill.tables(rows)] == ["prefill", "in-flight"]


def test_a_pool_beyond_the_limit_is_refused():
    with pytest.raises(BadInput, match="the limit is 4,194,304"):
        measure([10**12])


def test_a_conversation_that_outgrows_the_smallest_pool_is_left_out():
    long = Call(((7, 5000),), (9, 1), 0)
    kept = prefill.fitting(Workload("any", (*CALLS, long)), 4000)
    assert kept.calls == tuple(CALLS[1:])


def cases(*arguments):
    return Plans(cli.parser().parse_args(arguments), dense=False).cases()


def test_by_default_three_layouts_run_in_four_pools_and_in_one_with_company():
    found = [(case.name, case.pools, case.in_flight) for case in cases()]
    assert found[:2] == [
        ("qwen", [100_000, 200_000, 400_000, 800_000], 1),
        ("qwen", [400_000], 16),
    ]
    assert [name for name, _, _ in found[::2]] == list(layouts.REAL_PROPORTIONS)


def test_a_pool_is_given_in_tokens_or_in_bytes():
    layout = f"full block=64 count=2; block_bytes={1 << 20}"
    case, _ = cases("--layout", layout, "--pool-size", "50k,1GiB")
    assert case.pools == [1024 // 2 * 64, 50_000]
    with pytest.raises(BadInput, match="needs block_bytes"):
        cases("--pool-size", "1GiB")


@pytest.mark.parametrize("flag", ["--blocks", "--pools", "--in-flight"])
def test_a_huge_number_is_refused_with_the_limit(flag, capsys):
    with pytest.raises(SystemExit):
        cli.parser().parse_args([flag, "9" * 5000])
    assert "the limit is" in capsys.readouterr().err


def test_uptime_measures_each_variant(monkeypatch):
    monkeypatch.setattr("benchmark.aging._LAPS", 1)
    monkeypatch.setattr("benchmark.aging.POOL", 200)
    rows = list(uptime.measure(SIDES, {"mine": LAYOUT}, 5, 32_768, 400))
    assert [row.variant for row in rows] == ["stock", "patched-no-unit", "patched"]
    assert all(row.aged_seconds > 0 and row.waiting_step_seconds > 0 for row in rows)
    assert uptime.table(rows).rows[0][6] == "1.00"
