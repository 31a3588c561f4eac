"""`verify`'s verdicts on simulated servers, and how often chance sways them."""

import math
import random
from collections import Counter

import pytest
from verify_model import BLOCK, UNIT, Model

from kvpatch.verify.judge import Verdict, judge
from kvpatch.verify.meter import cost_of
from kvpatch.verify.plan import make_plan
from kvpatch.verify.script import Script

RIGHT, WRONG, CANT_TELL = Verdict.RIGHT, Verdict.WRONG, Verdict.CANT_TELL


def plan_for(model, length=None, max_length=math.inf, **stated):
    config = {"block_size": str(BLOCK), "prefix_match_unit": str(UNIT), **stated}
    return make_plan([config] * model.engines, max_length, length)


def judged(model, seed=0, **options):
    script = Script(model, plan_for(model, **options), list(range(500)), seed)
    return judge(script, lambda _: None)


def verdicts(runs, **attributes):
    models = (Model(seed, **attributes) for seed in range(runs))
    found = (judged(model, seed, length=400) for seed, model in enumerate(models))
    return Counter(its.verdict for its in found)


def beyond(window):
    return lambda hit: 0.5 * (hit.tokens >= window)


def same_step(hit):
    return 0.5 * hit.is_from_this_step


@pytest.mark.parametrize(
    "attributes, verdict, words",
    [
        ({"noise": 0.05}, RIGHT, "7 of 7 resends hit"),
        ({"error_after": lambda _: 0.01}, WRONG, "a warm resend"),
        ({"error_after": lambda _: 0.3, "noise": 0.05}, WRONG, "replays"),
        ({"error_after": beyond(2048)}, WRONG, "of 2,145 tokens"),
        ({"error_after": beyond(4096)}, WRONG, "of 4,161 tokens"),
        ({"error_after": beyond(8192)}, RIGHT, "no window longer than 4,"),
        ({"error_after": same_step, "engines": 2}, WRONG, "a warm burst"),
        ({"error_after": same_step, "engines": 8}, WRONG, "a warm burst"),
        ({"error_after": lambda hit: hit.engine == 2, "engines": 3}, WRONG, "engine 2"),
        ({"engines": 8}, RIGHT, "each of 8 engines"),
        ({"engines": 2, "takes_rank": False}, CANT_TELL, "only 0 of 8 resends"),
        ({"noise": 2}, CANT_TELL, "would hide"),
        ({"noise_at": lambda length: 2 * (length > 4000)}, CANT_TELL, "at 4,161"),
        ({"noise_at": lambda length: 0.05 * (length > 1000)}, RIGHT, "to be chance"),
        ({"caches": False}, CANT_TELL, "0 of 7 resends hit"),
        ({"salted": False}, CANT_TELL, "cache_salt"),
    ],
)
def test_verdicts(attributes, verdict, words):
    found = judged(Model(**attributes))
    assert found.verdict is verdict and words in found.reason, found.reason


def test_a_stated_window_is_passed_or_the_server_is_not():
    window = {"sliding_window": "8192"}
    assert judged(Model(error_after=beyond(8192)), **window).verdict is WRONG
    found = judged(Model(), length=1024, **window)
    assert found.verdict is CANT_TELL and "--length 8192" in found.reason
    # No hit can pass a window as long as the context.
    assert judged(Model(), max_length=8192, **window).verdict is RIGHT


def test_long_prompts_that_miss_are_not_passed():
    class Small(Model):
        def complete(self, prompts, *args):
            self.caches = len(prompts[0]) < 3000
            return super().complete(prompts, *args)

    found = judged(Small())
    assert found.verdict is CANT_TELL and "smaller --length" in found.reason


@pytest.mark.parametrize("block", [1, 16, 128, 832, 3584])
@pytest.mark.parametrize("max_length", [12_800, 13_001, math.inf])
@pytest.mark.parametrize("length", [1, None, 20_000])
def test_every_request_fits_and_the_cost_is_as_stated(block, max_length, length):
    model = Model(caches=False)
    options = {"length": length, "max_length": max_length, "block_size": str(block)}
    judged(model, **options)
    sizes = [len(prompt) for call in model.calls for prompt in call]
    assert max(sizes) + 8 <= max_length
    assert sum(sizes) == cost_of(plan_for(model, **options))[0]


def test_an_undecided_suspect_is_no_pass_and_the_bound_holds():
    class Wavering(Model):
        """Two resends of every five are off, at one length."""

        def error_after(self, hit):
            if len(self.calls[-1][0]) != 193:
                return 0
            self.turn += 1
            return self.turn % 5 in (1, 3)

    found = judged(model := Wavering(), length=1)
    assert found.verdict is CANT_TELL and "12 of 30 replays" in found.reason
    usual, most = cost_of(plan_for(model, length=1))
    assert usual < sum(len(p) for call in model.calls for p in call) <= most


RUNS = [40, pytest.param(1000, marks=pytest.mark.slow)]


@pytest.mark.parametrize("runs", RUNS)
@pytest.mark.parametrize(
    "attributes",
    [
        {"odd_share": 0.02, "odd_size": 0.1},
        {"odd_share": 0.04, "odd_size": 3},
        {"odd_share": 0.04, "odd_size": 0.5, "noise": 0.05},
    ],
    ids=["2%", "4%, as large as a fault", "4% above noise"],
)
def test_rare_rounding_rarely_convicts_and_mostly_decides(runs, attributes):
    counts = verdicts(runs, **attributes)
    print(dict(counts))
    assert counts[WRONG] < 0.01 * runs
    assert counts[RIGHT] >= 0.9 * runs


@pytest.mark.parametrize("runs", RUNS)
def test_a_race_that_strikes_most_bursts_is_found_among_the_rounding(runs):
    race = random.Random(0)
    counts = verdicts(
        runs,
        odd_share=0.04,
        odd_size=0.1,
        error_after=lambda hit: same_step(hit) * (race.random() < 0.7),
    )
    print(dict(counts))
    assert counts[WRONG] >= 0.9 * runs
    assert counts[RIGHT] < 0.01 * runs
