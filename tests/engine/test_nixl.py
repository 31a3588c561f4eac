"""Prefill in one engine and decode in another, over NIXL on loopback."""

import loopback_nixl
import pytest
from cold_and_warm import (
    CLEARLY_WRONG,
    NEW_TOKENS,
    PIN,
    UNIT,
    Client,
    assert_same,
    promised,
)

from rig.stack import drafters
from rig.stack.engine import Stack

pytestmark = pytest.mark.slow

PAGE = 128
LENGTH = 2 * PAGE + 104


@pytest.fixture(scope="module", params=[UNIT, None] if PIN != "0.28.0" else [])
def unit(request):
    return request.param


@pytest.fixture(scope="module")
def engines(start, unit):
    def side(name):
        options = {"speculative_config": drafters.dflash(), "prefix_match_unit": unit}
        return start("nemotronh", kind=Stack, **options, **loopback_nixl.options(name))

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(loopback_nixl.library())
        with side("prefiller") as prefiller, side("decoder") as decoder:
            yield prefiller, decoder
            assert prefiller.addresses() == decoder.addresses() == {"127.0.0.1"}


@pytest.fixture
def client(engines, request):
    """Its cold replies are the decoder's, with no transfer."""
    return Client(engines[1], request.node.originalname)


def disaggregate(engines, prompt, decoded=None):
    """Return the prefiller's hit, the tokens that the decoder loaded, and its reply."""
    prefiller, decoder = engines
    first = prefiller.transfer(prompt, 1, {"do_remote_decode": True})
    before = decoder.counters()
    reply = decoder.transfer(decoded or prompt, NEW_TOKENS, first.transfer)
    loaded = (decoder.counters() - before)["external_prefix_cache_hits"]
    return first.cached_tokens, loaded, reply


def test_the_prefiller_hits_and_the_decoder_loads(engines, client, unit):
    prompt = client.text(LENGTH)
    hit, loaded, reply = disaggregate(engines, prompt)
    assert (hit, loaded) == (0, LENGTH - 1)
    assert_same(reply, client.cold(prompt))

    # Both sides have a prefix now, and the load goes on top of the decoder's.
    for later in (prompt, prompt + reply.tokens + client.text(60)):
        hit, loaded, reply = disaggregate(engines, later)
        assert hit in promised(LENGTH, unit or PAGE)
        assert loaded
        assert_same(reply, client.cold(later))


def test_what_the_decoder_loaded_serves_local_requests(engines, client):
    """It was sent only the last window and state, and may cache no other."""
    prompt = client.text(LENGTH + PAGE)
    *_, reply = disaggregate(engines, prompt)
    client.hit(prompt + reply.tokens + client.text(20))
    for shared in (PAGE + 20, 3 * PAGE + 20):
        client.hit(prompt[:shared] + client.other_than(prompt[shared:], 20))


def test_another_prompts_kv_is_noticed(engines, client):
    sent, decoded = client.text(LENGTH), client.text(LENGTH)
    *_, reply = disaggregate(engines, sent, decoded)
    assert reply.distance(client.cold(decoded)) > CLEARLY_WRONG
