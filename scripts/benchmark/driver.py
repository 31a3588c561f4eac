"""Sends a workload's calls through the simulator, in a `Side`'s process."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from kvpatch.sim import Layout, Simulator, min_blocks
from kvpatch.sim.simulator import Hasher
from kvpatch.traffic.calls import Call, Workload
from kvpatch.traffic.replay import Replay, Replayer, tokens_of
from rig import overlay


class Driver(Simulator):
    def __init__(self, layout: Layout, full_pool: bool = False) -> None:
        super().__init__(layout)
        if full_pool:
            self.fill_pool()

    def send(self, call: Call, hasher: Hasher) -> Any:
        token, length = call.reply
        request = self.add(tokens_of(call.prompt), length, hasher=hasher)
        self.worker.reply_tokens[request.request_id] = token
        return request


def refusal(layout: Layout) -> str | None:
    """Return why vLLM would not start with `layout`, if it would not."""
    try:
        Simulator(layout)
    except (ValueError, AssertionError, NotImplementedError) as error:
        return str(error) or repr(error)
    overlay.assert_tree()
    return None


def smallest_pool(layout: Layout) -> int:
    """Some releases leave the null block out of their minimum."""
    return min_blocks(layout) + 1


@lru_cache(maxsize=1)
def _replayer(workload: Workload) -> Replayer:
    """It keeps the hashes, which would be most of each further run."""
    return Replayer(workload)


def replay_one(
    workload: Workload, layout: Layout, full_pool: bool = False, in_flight: int = 1
) -> Replay:
    return _replayer(workload).run(Driver(layout, full_pool), in_flight=in_flight)


def replay(
    workload: Workload, layouts: Sequence[Layout], full_pool: bool = False
) -> list[list[int]]:
    """Send the calls one at a time, and return their hits for each layout."""
    return [replay_one(workload, layout, full_pool).hits for layout in layouts]
