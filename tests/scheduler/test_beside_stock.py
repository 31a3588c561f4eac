"""The same requests through this tree and through stock, which sets the bar."""

import contextlib
import itertools
import random
from dataclasses import replace

import outcomes
import pytest
from scenarios import random_layout, random_prompt
from shadow_engine import ShadowEngine


@pytest.fixture(scope="module")
def theirs(stock, scenarios):
    return list(stock.map(outcomes.run, scenarios))


@pytest.mark.parametrize("kind", outcomes.KINDS_BESIDE_STOCK)
def test_no_scenario_fares_worse_than_on_stock(kind, scenarios, ours, theirs):
    assert sum(outcome.is_sound for outcome in theirs) > len(theirs) // 2
    failed = [
        f"seed {scenario.seed}: {faults[kind]}"
        for scenario, *both in zip(scenarios, ours, theirs, strict=True)
        if kind in (faults := outcomes.beside_stock(scenario, *both))
    ]
    assert not failed, "\n".join(failed)


def no_fix_applies(scenario):
    """Leaves out the settings under which a fix changes what is scheduled."""
    layout = scenario.layout
    pages = {size for g in layout.groups for size in (g.page, layout.span(g))}
    return (
        not scenario.connector
        and not layout.priority
        and layout.lookahead <= 1
        and layout.scheduler != "diffusion"
        # Beside Mamba, mixed pages and a small budget move the prefill's stops.
        and not (layout.has_mamba and len(pages) > 1)
        and not (layout.has_mamba and layout.max_batched_tokens < 512)
    )


@pytest.mark.patch("resume-points")
def test_the_fixed_policy_schedules_as_stock_does(scenarios, stock):
    fixed = [
        outcomes.with_layout(scenario, unit=None, resume_policy="fixed")
        for scenario in filter(no_fix_applies, scenarios)
    ]
    compared, differing = 0, []
    for scenario, theirs in zip(fixed, stock.map(outcomes.run, fixed), strict=True):
        if theirs.is_sound:
            compared += 1
            if found := outcomes.first_difference(outcomes.run(scenario), theirs):
                differing.append(f"seed {scenario.seed}: {found}")
    assert compared >= 30
    assert not differing, "\n".join(differing)


def hits(seed, with_unit):
    """The layout, and the hits of ten requests that run one after another."""
    rng = random.Random(seed)
    layout = random_layout(rng)
    layout = replace(
        layout,
        unit=layout.unit if with_unit else None,
        # Stock stalls on a longer lookahead.
        lookahead=min(layout.lookahead, 1),
        # A denser setting keeps Mamba states wherever chunks happen to end.
        retention=0 if layout.has_mamba else layout.retention,
    )
    engine, earlier, result = ShadowEngine(layout), [], []
    for _ in range(10):
        prompt = random_prompt(rng, earlier)
        hit, chat = engine.chat(prompt, rng.randint(1, 24))
        earlier += [prompt, chat]
        result.append(hit)
    return layout, result


def floor_of(seed):
    """A run in which stock reads wrong KV, or crashes, sets no floor."""
    with contextlib.suppress(AssertionError):
        return hits(seed, with_unit=False)[1]


def test_with_nothing_evicted_no_request_hits_less_than_on_stock(stock):
    seeds = range(250)
    found = zip(seeds, stock.map(floor_of, seeds), strict=True)
    floors = {seed: floor for seed, floor in found if floor}
    assert len(floors) >= 0.9 * len(seeds)
    assert any(map(any, floors.values()))
    for with_unit in (True, False):
        gain_beside_mamba = 0
        for seed, floor in floors.items():
            layout, ours = hits(seed, with_unit)
            gains = [a - b for a, b in zip(ours, floor, strict=True)]
            if layout.has_mamba:
                gain_beside_mamba += sum(gains)
                gains = while_states_are_stocks(layout, gains)
            assert min(gains, default=0) >= 0, (seed, ours, floor)
        assert gain_beside_mamba >= 0


def while_states_are_stocks(layout, gains):
    """Only a prefill leaves a Mamba state. A longer hit skips one that stock runs, and
    a backend that exports a state takes the unit's in place of the block's."""
    if layout.unit and layout.mamba_checkpoints:
        return []
    return list(itertools.takewhile(lambda gain: gain <= 0, gains))
