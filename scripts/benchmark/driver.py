"""Sends a workload's calls through the simulator, in a `Side`'s process."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmark.traffic import Call, Workload
from kvpatch.sim import Layout, Simulator, min_blocks
from kvpatch.sim.simulator import Hasher
from rig import overlay


def tokens_of(call: Call) -> Any:
    tokens, counts = zip(*call.prompt, strict=True)
    return np.repeat(np.array(tokens, np.int32), counts)


class Driver(Simulator):
    def __init__(self, layout: Layout, full_pool: bool = False) -> None:
        super().__init__(layout)
        if full_pool:
            self.fill_pool()

    def send(self, call: Call, prompt: Any, hasher: Hasher) -> Any:
        token, length = call.reply
        request = self.add(prompt, length, hasher=hasher)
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


def replay(
    workload: Workload, layouts: Sequence[Layout], full_pool: bool = False
) -> list[list[int]]:
    """Send the calls one at a time, and return their hits for each layout."""
    prompts = [np.array(call.prompt, np.int32).T for call in workload.calls]
    # Hashing would be most of the run, so no prefix is hashed twice.
    known: dict[tuple[int, int], dict[int, list[bytes]]] = {}
    results = []
    for layout in layouts:
        driver = Driver(layout, full_pool)
        unit = driver.scheduler.hash_block_size
        hashes = known.setdefault((unit, layout.lookahead), {})
        for index, call in enumerate(workload.calls):
            match = workload.matches[index]
            source, shared = match.call, match.tokens
            if index in hashes:
                source, shared = index, call.length
            prefix = hashes.get(source, [])[: max(shared - layout.lookahead, 0) // unit]
            hasher = _starting_with(prefix, driver.hasher)
            request = driver.send(call, np.repeat(*prompts[index]), hasher)
            driver.drain()
            hashes[index] = request.block_hashes
        results.append(list(driver.hits.values()))
    return results


def _starting_with(prefix: list[bytes], hasher: Hasher) -> Hasher:
    def hash_the_rest(request: Any) -> list[bytes]:
        if not request.block_hashes:
            request.block_hashes.extend(prefix)
        return hasher(request)

    return hash_the_rest
