"""The plain cache and the scores, against which replays are judged."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from kvpatch.traffic import synthetic, yardsticks
from kvpatch.traffic.calls import Call, Workload


@st.composite
def calls(draw):
    names = draw(st.lists(st.integers(1, 3), min_size=2, max_size=3, unique=True))
    *prompt, reply = ((name, draw(st.integers(1, 4))) for name in names)
    return Call(tuple(prompt), reply)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(calls(), max_size=10), st.integers(1, 20))
def test_plain_equals_an_lru_cache_of_single_tokens(sent, capacity):
    cache, expected = [], []
    for call in sent:
        text = [token for token, count in call.computed for _ in range(count)]
        prefixes = [text[: n + 1] for n in range(len(text))]
        expected.append(sum(p in cache for p in prefixes[: call.length - 1]))
        cache = (prefixes + [p for p in cache if p not in prefixes])[:capacity]
    assert yardsticks.plain_hits(Workload("any", tuple(sent)), capacity) == expected


def test_a_score_counts_all_prefill_but_only_warm_requests_in_the_median():
    workload = Workload("resend", (Call(((1, 101),), (2, 1)),) * 4)
    score = yardsticks.score(workload, [0, 100, 96, 0], recomputed=0)
    assert score == yardsticks.Score(208, 2.0, 4)


def test_tenants_ask_a_few_questions_each_among_one_off_prompts():
    calls = synthetic.tenants().calls
    one_offs = sum(len(call.prompt) == 1 for call in calls)
    assert 0.25 < one_offs / len(calls) < 0.35
    assert max(Counter(call.prompt[0] for call in calls).values()) == 6


def test_the_95th_percentile_is_of_the_warm_requests():
    workload = Workload("resends", (Call(((1, 101),), (2, 1)),) * 41)
    score = yardsticks.score(workload, [0, *range(61, 101)])
    assert (score.median_excess, score.p95_excess) == (20, 37)
