"""Steps the real scheduler with a worker that computes nothing.

Importing this imports vLLM, so only a `Side`'s process does.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmark.traffic import Call, Workload
from rig import overlay
from rig.adapter import requests, scheduling
from rig.layout import Layout

Hasher = Callable[[Any], list[bytes]]
_MOST_IDLE_STEPS = 100
# No workload has tokens this high.
_FILLER = 1 << 30


def tokens_of(call: Call) -> Any:
    tokens, counts = zip(*call.prompt, strict=True)
    return np.repeat(np.array(tokens, np.int32), counts)


class Driver:
    def __init__(self, layout: Layout, full_pool: bool = False) -> None:
        self.layout = layout
        self.scheduler = scheduling.make_scheduler(layout)
        self.hasher = scheduling.block_hasher(self.scheduler)
        self.hits: dict[str, int] = {}
        self._reply_tokens: dict[str, int] = {}
        self._in_flight: deque[tuple[Any, Any]] = deque()
        self._idle_steps = 0
        if full_pool:
            self._fill_pool()

    def _fill_pool(self) -> None:
        """Serve one-off prompts until every block has been cached once."""
        layout = self.layout
        length = layout.max_model_len - layout.spec_tokens - 2
        pages = sum(
            min(length, group.window or length) // layout.span(group)
            for group in layout.groups
            if group.kind != "mamba"
        )
        for index in range(layout.num_blocks // max(pages, 1) + 1):
            call = Call(((_FILLER + index, length),), (0, 1))
            self.add(call, tokens_of(call), self.hasher)
            self.drain()
        self.hits.clear()

    def add(self, call: Call, prompt: Any, hasher: Hasher) -> Any:
        name = str(len(self._reply_tokens))
        self._reply_tokens[name], length = call.reply
        request = requests.from_array(name, prompt, length, hasher)
        self.scheduler.add_request(request)
        return request

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self.scheduler.has_unfinished_requests())

    def drain(self) -> None:
        while self.busy:
            self.step()

    def step(self) -> None:
        output = self.scheduler.schedule()
        for name, hit in requests.hits(output).items():
            self.hits.setdefault(name, hit)
        self._in_flight.append((output, self._execute(output)))
        idle = not output.total_num_scheduled_tokens
        self._idle_steps = self._idle_steps + 1 if idle else 0
        if self._idle_steps > _MOST_IDLE_STEPS:
            raise RuntimeError(f"the scheduler has stalled on {self.layout}")
        while len(self._in_flight) > (self.layout.async_scheduling and not idle):
            output, result = self._in_flight.popleft()
            self.scheduler.update_from_output(output, result)
            if self.layout.spec_tokens and not self.layout.async_scheduling:
                requests.propose(
                    self.scheduler, result.req_ids, self.layout.spec_tokens
                )

    def _execute(self, output: Any) -> Any:
        """Sample each reply's token, and accept half of the drafts, rounded up."""
        sampled = {}
        for name in output.num_scheduled_tokens:
            drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
            samples = not self.scheduler.requests[name].is_prefill_chunk
            count = samples * (1 + (drafts + 1) // 2)
            sampled[name] = [self._reply_tokens[name]] * count
        return scheduling.step_result(sampled)


def refusal(layout: Layout) -> str | None:
    """Return why vLLM would not start with `layout`, if it would not."""
    overlay.assert_tree()
    try:
        scheduling.make_scheduler(layout)
    except (ValueError, AssertionError, NotImplementedError) as error:
        return str(error) or repr(error)
    return None


def smallest_pool(layout: Layout) -> int:
    return scheduling.min_blocks(layout)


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
            request = driver.add(call, np.repeat(*prompts[index]), hasher)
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
