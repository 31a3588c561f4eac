"""A sliding window over NIXL, where that of the last token starts a block early."""

import loopback_nixl
import pytest
from cold_and_warm import CLEARLY_WRONG, NEW_TOKENS, PIN, Client, assert_same

from rig import trees
from rig.models import WINDOW
from rig.stack.engine import Stack

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(PIN == "0.28.0", reason="the rig has no NIXL for it"),
]

PAGE = 128
LENGTH = PAGE + WINDOW - 1


def disaggregate(start, tree):
    """Return the decoder's reply after a transfer, and its reply without one."""

    def side(name):
        options = {"tree": tree, "kind": Stack, "block_size": PAGE}
        return start("gemma3", **options, **loopback_nixl.options(name))

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(loopback_nixl.library())
        with side("prefiller") as prefiller, side("decoder") as decoder:
            client = Client(decoder, "window")
            prompt = client.text(LENGTH)
            sent = prefiller.transfer(prompt, 1, {"do_remote_decode": True})
            warm = decoder.transfer(prompt, NEW_TOKENS, sent.transfer)
            assert decoder.counters()["external_prefix_cache_hits"] == LENGTH
            return warm, client.cold(prompt)


def test_the_decoder_gives_the_cold_output(start, tree):
    assert_same(*disaggregate(start, tree))


def test_stocks_decoder_reads_a_null_block(start, pin):
    warm, cold = disaggregate(start, trees.stock(pin))
    assert warm.distance(cold) > CLEARLY_WRONG
