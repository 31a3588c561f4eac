"""The limit, against which every hit is measured, and the pools that are tried."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmark import hits, pool
from benchmark.cost import least_seconds
from kvpatch.traffic import synthetic as workloads
from kvpatch.traffic.calls import Call, Workload


def limits(*calls):
    return Workload("test", calls).limits


def tokens(runs):
    return [token for token, count in runs for _ in range(count)]


def test_a_resend_computes_its_last_token():
    call = Call(((1, 100),), (2, 5))
    assert limits(call, call) == [0, 99]


def test_the_next_turn_reuses_all_but_the_last_token_of_the_reply():
    first = Call(((1, 100),), (2, 20))
    assert limits(first, Call(((1, 100), (2, 20), (3, 7)), (4, 1))) == [0, 119]


def test_the_best_earlier_call_counts_and_not_the_latest():
    long, short = (Call(((1, n), (n, 5)), (2, 1)) for n in (90, 10))
    assert limits(long, short, Call(((1, 50), (3, 5)), (2, 1))) == [0, 10, 50]


@st.composite
def calls(draw):
    names = draw(st.lists(st.integers(1, 3), min_size=2, max_size=4, unique=True))
    *prompt, reply = ((name, draw(st.integers(1, 3))) for name in names)
    return Call(tuple(prompt), reply)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(calls(), max_size=8))
def test_limits_equal_a_comparison_token_by_token(sent):
    computed, expected = [[]], []
    for call in sent:
        prompt = tokens(call.prompt)
        shared = (os.path.commonprefix([prompt[:-1], text]) for text in computed)
        expected.append(max(map(len, shared)))
        computed.append(prompt + tokens([call.reply])[:-1])
    assert limits(*sent) == expected


@pytest.mark.parametrize("name", workloads.SYNTHETIC)
def test_only_the_first_call_of_a_synthetic_session_is_cold(name):
    workload = workloads.synthetic(name)
    pairs = zip(workload.calls, workload.limits, strict=True)
    cold = [call.session for call, limit in pairs if not limit]
    assert sorted(cold) == list(range(workloads.SESSIONS))
    assert workload == workloads.synthetic(name)


def test_a_row_compares_hits_with_the_limit_and_with_stock():
    found = {"stock": 700, "patched-no-unit": 700, "patched": 610}
    row = hits.Row("chat", "any", 50, 10, 1000, 900, found)
    assert row.excess("stock") == 20
    assert row.prefill_ratio("stock") == 3
    assert row.loss("patched") == pytest.approx(0.1)
    assert row.below_stock


def test_pool_sizes_have_equal_ratios_and_end_with_the_roomy_pool():
    assert hits.pool_sizes(10, 1000, 3) == [10, 100, 1000]
    assert hits.pool_sizes(10, 1000, 1) == [1000]


@pytest.mark.parametrize("needed", [10, 11, 37, 4321, 5000])
def test_the_search_finds_the_least_pool_that_is_enough(needed):
    found = pool.least_enough(10, 5000, lambda blocks: blocks >= needed)
    assert needed <= found <= needed * (1 + pool.PRECISION)


def test_the_search_says_when_no_pool_is_enough():
    assert pool.least_enough(10, 5000, lambda blocks: blocks > 5000) is None


def test_a_disturbance_in_each_run_does_not_count():
    assert least_seconds([[10**9, 9 * 10**9], [7 * 10**9, 2 * 10**9]]) == 3
