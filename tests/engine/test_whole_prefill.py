"""A Mamba hybrid says the same warm as cold with chunked prefill off."""

import pytest
from cold_and_warm import UNIT, Client


@pytest.mark.patch("whole-prefill")
@pytest.mark.slow
@pytest.mark.parametrize("unit, hit", [(None, 768), (UNIT, 992)])
def test_without_chunked_prefill(start, unit, hit):
    options = {"enable_chunked_prefill": False, "prefix_match_unit": unit}
    with start("nemotronh_swa", max_model_len=2048, **options) as engine:
        client = Client(engine, "whole")
        prompt = client.text(1000)
        reply = client.send(prompt)
        assert client.hit(prompt) == hit
        assert client.hit(prompt + client.other_than(reply, 300)) == hit
        assert client.hit(prompt[:900] + client.other_than(prompt[900:], 50)) == 768
