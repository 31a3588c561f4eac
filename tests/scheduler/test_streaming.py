"""Streaming-input sessions, whose prompt grows after they have decoded."""

import pytest
from shadow_engine import ShadowEngine, text

from kvpatch.sim import Group, Layout

FULL = Group("full", 128)
LAYOUTS = [(FULL, Group("mamba", 128)), (FULL, Group("swa", 128, 200))]


@pytest.mark.parametrize("groups", LAYOUTS)
def test_a_grown_prompt_hits_within_a_unit_of_its_end(groups):
    engine = ShadowEngine(Layout(groups, 16))
    _, tokens = engine.stream([text(140), text(70, seed=1)], max_tokens=5)
    assert engine.serve(tokens[:214] + text(20, seed=2)) == 208


@pytest.mark.parametrize("groups", LAYOUTS)
def test_a_discarded_token_leaves_no_key(groups):
    """The sampled token that the second input replaces would end a page."""
    engine = ShadowEngine(Layout(groups, 16))
    sampled, _ = engine.stream([text(123), text(70, seed=1)], max_tokens=5)
    assert len(sampled) == 128
    assert engine.serve(sampled + text(20, seed=2)) <= 112


def test_a_later_input_fits_the_pool_that_fits_it_cold():
    groups = FULL, Group("swa", 16, 64)
    engine = ShadowEngine(Layout(groups, num_blocks=17, max_batched_tokens=64))
    engine.stream([text(120), text(700, seed=1)], max_tokens=30)
    assert engine.requests["0"].num_preemptions == 0
