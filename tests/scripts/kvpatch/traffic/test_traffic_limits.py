"""The limit, against which every hit is measured."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
