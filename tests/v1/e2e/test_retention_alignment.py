"""--align-block-size-to-retention starts a model that is refused without it."""

import pytest
from cold_and_warm import Client

from rig.engine import EngineError

INTERVAL = 1024
SETTINGS = {
    # This state takes a page of 384 tokens, which does not divide the interval.
    "config": {"ssm_state_size": 128},
    "prefix_cache_retention_interval": INTERVAL,
    # A Mamba state exists only where a chunk ends, here after two pages of 512.
    # The option would fall back on this, which 384 does divide.
    "max_num_batched_tokens": 1152,
}


def test_refusal_names_the_option(start):
    with pytest.raises(EngineError, match="ValueError.*align-block-size-to-retention"):
        start("nemotronh_swa", **SETTINGS)


def test_aligned_page_keeps_a_checkpoint_at_the_interval(start):
    aligned = {"align_block_size_to_retention": True}
    with start("nemotronh_swa", **SETTINGS, **aligned) as engine:
        assert set(engine.pages) == {512}
        client = Client(engine, "aligned")
        prompt = client.text(2200)
        client.send(prompt)
        assert client.hit(prompt[:1200] + client.text(100)) == INTERVAL
        assert client.hit(prompt) == 2048
