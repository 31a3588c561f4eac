"""--align-block-size-to-retention starts a model that is refused without it."""

import pytest
from cold_and_warm import Client

from rig.engine import EngineError

INTERVAL = 1024
# This state takes a page of 384 tokens, which does not divide the interval.
LARGE_STATE = {"ssm_state_size": 128}


@pytest.fixture
def start_with_interval(start, pin, monkeypatch):
    interval = {"prefix_cache_retention_interval": INTERVAL}
    if pin.version == "0.28.0":
        monkeypatch.setenv("VLLM_PREFIX_CACHE_RETENTION_INTERVAL", str(INTERVAL))
        interval = {}
    return lambda **options: start(
        "nemotronh_swa", config=LARGE_STATE, **interval, **options
    )


def test_refusal_names_the_option(start_with_interval):
    with pytest.raises(EngineError, match="ValueError.*align-block-size-to-retention"):
        start_with_interval()


def test_aligned_page_keeps_a_checkpoint_at_the_interval(start_with_interval):
    with start_with_interval(align_block_size_to_retention=True) as engine:
        assert set(engine.pages) == {512}
        client = Client(engine, "aligned")
        prompt = client.text(2200)
        client.send(prompt)
        assert client.hit(prompt[:1200] + client.text(100)) == INTERVAL
        assert client.hit(prompt) == 2048
