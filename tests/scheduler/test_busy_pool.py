"""Total prefill in a full pool, most of which running requests hold."""

from dataclasses import replace

import pytest

from kvpatch.sim import Group, Layout, Simulator
from kvpatch.traffic import synthetic, yardsticks
from kvpatch.traffic.replay import Replayer

QWEN = Group("full", 832), *[Group("mamba", 832)] * 3
DFLASH = (
    *[Group("full", 1664)] * 2,
    *[Group("mamba", 1664)] * 5,
    Group("dflash", 1664, 2048),
)


@pytest.mark.patch("resume-points")
@pytest.mark.parametrize(
    "layout",
    [
        Layout(QWEN, 64, num_blocks=360),
        Layout(DFLASH, 64, num_blocks=540, spec_tokens=3),
    ],
    ids=["qwen", "dflash"],
)
def test_a_unit_keeps_the_guarantee_with_many_requests_in_flight(layout):
    """These pools only just keep a system prompt from one question to the next."""
    workload = synthetic.tenants(200)

    def prefill(layout):
        simulator = Simulator(replace(layout, max_model_len=16384, max_num_seqs=16))
        simulator.fill_pool()
        replay = Replayer(workload).run(simulator, in_flight=16)
        return yardsticks.score(workload, replay.hits, replay.recomputed).prefill_tokens

    as_stock = replace(layout, unit=None, resume_policy="fixed")
    assert prefill(replace(layout, unit=None)) <= 1.02 * prefill(as_stock)
    # The unit's points may hold 5% of the pool, which here is much of the LRU.
    less_share = replace(as_stock, num_blocks=int(0.95 * layout.num_blocks))
    assert prefill(layout) <= 1.10 * prefill(less_share)
