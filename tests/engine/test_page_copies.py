"""The copy behind a hit inside a page: needed, and never made too early."""

import pytest
from cold_and_warm import CLEARLY_WRONG, UNIT, Client

from rig import trees
from rig.engine import TOLERANCE

# Under dense retention, the guard on Mamba states happens to hide the fault.
SPARSE = {"prefix_match_unit": UNIT, "prefix_cache_retention_interval": 0}


@pytest.mark.parametrize(
    "model", ["gemma3", pytest.param("nemotronh_swa", marks=pytest.mark.slow)]
)
def test_dropping_the_copies_is_noticed(start, model):
    with start(model, prefix_match_unit=UNIT) as engine:
        client = Client(engine, model)
        prompt = client.text(1000)
        client.send(prompt)
        engine.drop_copies()
        assert client.distances(prompt)[0] > CLEARLY_WRONG


def same_step_burst(engine):
    """Cache 1,000 tokens, then admit the same continuation twice in one step."""
    client = Client(engine, "burst")
    prompt = client.text(1600)
    client.send(prompt[:1000])
    return client.compare(prompt, prompt)


def test_no_copy_of_a_page_that_the_step_writes(start):
    with start("lfm2", **SPARSE) as engine:
        for warm, cold in same_step_burst(engine):
            assert warm.distance(cold) <= TOLERANCE
            assert warm.cached_tokens >= 992


@pytest.mark.patch("same-step-page-copy")
def test_stock_copies_a_page_that_the_step_writes(start, pin):
    with start("lfm2", tree=trees.stock(pin), **SPARSE) as engine:
        first, second = (warm.distance(cold) for warm, cold in same_step_burst(engine))
    assert first <= TOLERANCE
    assert second > CLEARLY_WRONG
