"""--align-block-size-to-retention, on a model whose state takes a page of 384."""

import pytest
from cold_and_warm import PIN, Client

from rig.engine import EngineError

pytestmark = pytest.mark.slow

INTERVAL = 1024
if PIN in ("0.28.0", "0.35.0"):
    # A Mamba state exists only where a chunk ends, here after two pages of 512.
    # The option would fall back on the budget, which 384 does divide.
    GRID = {"prefix_cache_retention_interval": INTERVAL, "max_num_batched_tokens": 1152}
else:
    # Mamba takes no interval, and the option fits the page to the step's budget.
    GRID = {"prefix_cache_retention_interval": None, "max_num_batched_tokens": INTERVAL}
SETTINGS = {"config": {"ssm_state_size": 128}, **GRID}


def test_a_refused_interval_names_the_way_out(start):
    settings = SETTINGS | {"prefix_cache_retention_interval": INTERVAL}
    takes_intervals = GRID["prefix_cache_retention_interval"]
    advice = "align-block-size-to-retention" if takes_intervals else "0 or None"
    with pytest.raises(EngineError, match=f"Value ?[Ee]rror.*{advice}"):
        start("nemotronh_swa", **settings)


def test_aligned_page_keeps_a_checkpoint_at_the_interval(start):
    aligned = {"align_block_size_to_retention": True}
    with start("nemotronh_swa", **SETTINGS, **aligned) as engine:
        assert set(engine.pages()) == {512}
        client = Client(engine, "aligned")
        prompt = client.text(2200)
        client.send(prompt)
        assert client.hit(prompt[:1200] + client.text(100)) == INTERVAL
        assert client.hit(prompt) == 2048
