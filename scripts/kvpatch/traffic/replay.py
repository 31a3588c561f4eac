"""Sends a workload through the simulator, quickly and with the same hits as slowly."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, get_args

import numpy as np

from kvpatch.sim import Layout, NullWorker, Simulator
from kvpatch.sim.layout import Kind
from kvpatch.traffic.calls import Call, Run, Workload

# Blocks that one call may leave in a group besides its own: copies and states.
_SPARE_BLOCKS = 4
_END_OF_TURN = 0
"""No run has this token."""
_LOOKAHEAD = 4
"""Among how many times `in_flight` waiting calls one that can start is sought."""


@dataclass(frozen=True)
class Replay:
    hits: list[int]
    recomputed: int
    """Prompt tokens that preempted requests computed a second time."""
    mean_in_flight: float
    seconds: float
    """CPU time in the step loop."""


def tokens_of(runs: Sequence[Run]) -> Any:
    tokens, counts = zip(*runs, strict=True)
    return np.repeat(np.array(tokens, np.int32), counts)


def roomy_pool(workload: Workload, layout: Layout, smallest: int) -> int:
    """A pool that evicts nothing, even under dense retention."""
    pairs = zip(workload.calls, workload.limits, strict=True)
    return smallest + sum(
        (call.length + call.reply_length - limit) // layout.span(group) + _SPARE_BLOCKS
        for call, limit in pairs
        for group in layout.groups
    )


def hashing_seconds(workload: Workload, simulator: Simulator) -> float:
    """What hashing every prompt would take. A replay hashes no prefix twice."""
    length = 64 * simulator.scheduler.hash_block_size + simulator.layout.lookahead
    request = simulator.request(tokens_of([(1, length)]))
    laps = []
    for _ in range(5):
        request.block_hashes.clear()
        start = time.thread_time()
        simulator.hasher(request)
        laps.append(time.thread_time() - start)
    return min(laps) * workload.prompt_tokens / length


class _Worker(NullWorker):
    """Gives each request its call's reply, and accepts half of the drafts."""

    def __init__(self, simulator: Simulator) -> None:
        super().__init__(simulator)
        self.replies: dict[str, deque[int]] = {}
        """The tokens to come. The last one repeats."""
        self.prefilled = 0

    def expect(self, name: str, call: Call) -> None:
        runs = *call.reply_start, (call.reply[0], 1)
        self.replies[name] = deque(t for t, count in runs for _ in range(count))

    def sample(self, name: str, count: int) -> list[int]:
        reply = self.replies[name]
        return [reply.popleft() if len(reply) > 1 else reply[0] for _ in range(count)]

    def execute(self, output: Any) -> Any:
        for name, count in output.num_scheduled_tokens.items():
            request = self._requests[name]
            unread = request.num_prompt_tokens - request.num_computed_tokens + count
            self.prefilled += min(max(unread, 0), count)
        return super().execute(output)


class _Shortcut:
    """Passes over the decode steps of a lone request in which no block is touched.

    A decode step takes a block, caches one or frees one only where the request's end,
    or its window's start, meets the edge of a block. Those steps all run, with a
    margin for drafts and for steps in flight, and so do a reply's first and last.
    """

    def __init__(self, layout: Layout) -> None:
        self._edges = {
            (layout.span(group), offset)
            for group in layout.groups
            for offset in (0, group.window)
        }
        self._stride = 1 + (layout.spec_tokens + 1) // 2
        steps = 2 + layout.async_scheduling
        self._margin = steps * (1 + layout.spec_tokens) + layout.lookahead
        self.is_sound = all(group.kind in get_args(Kind) for group in layout.groups)

    def take(self, request: Any, call: Call) -> None:
        token, count = call.reply
        end = request.num_prompt_tokens + request.max_tokens
        behind = request.num_tokens - self._margin
        if behind < end - count:
            return
        edges = (behind + (offset - behind) % span for span, offset in self._edges)
        skipped = min(end, *edges) - self._margin - request.num_tokens
        skipped -= skipped % self._stride
        if skipped > 0:
            request.append_output_token_ids([token] * skipped)
            request.num_computed_tokens += skipped


class Replayer:
    """Replays one workload as often as asked, and hashes each prefix once."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._hashed_by: tuple[int, int] | None = None
        self._hashes: dict[int, list[bytes]] = {}

    def run(
        self,
        simulator: Simulator,
        *,
        in_flight: int = 1,
        shortcut: bool = True,
        on_reply: Callable[[], None] = lambda: None,
    ) -> Replay:
        """Keep up to `in_flight` calls running, but one of each conversation."""
        calls = self._workload.calls
        simulator.worker = worker = _Worker(simulator)
        skipper = _Shortcut(simulator.layout)
        shortcut &= skipper.is_sound and in_flight == 1
        waiting = deque(range(len(calls)))
        running: dict[int, Any] = {}
        hits = [0] * len(calls)
        seconds, company = 0.0, 0

        def has_reply() -> bool:
            if any(request.is_finished() for request in running.values()):
                return True
            if shortcut:
                ((index, request),) = running.items()
                skipper.take(request, calls[index])
            return False

        while waiting or running:
            busy = {calls[index].session for index in running}
            for index in list(islice(waiting, _LOOKAHEAD * in_flight)):
                if len(running) < in_flight and calls[index].session not in busy:
                    waiting.remove(index)
                    busy.add(calls[index].session)
                    running[index] = self._add(simulator, index)
                    worker.expect(running[index].request_id, calls[index])
                    company += len(running)
            start = time.thread_time()
            simulator.drain(until=has_reply)
            seconds += time.thread_time() - start
            for index in [i for i, request in running.items() if request.is_finished()]:
                name = running.pop(index).request_id
                hits[index] = simulator.hits.pop(name)
                del worker.replies[name]
                on_reply()
        recomputed = worker.prefilled - self._workload.prompt_tokens + sum(hits)
        return Replay(hits, recomputed, company / len(calls), seconds)

    def _add(self, simulator: Simulator, index: int) -> Any:
        call, match = self._workload.calls[index], self._workload.matches[index]
        unit = simulator.scheduler.hash_block_size
        lookahead = simulator.layout.lookahead
        if self._hashed_by != (unit, lookahead):
            self._hashed_by, self._hashes = (unit, lookahead), {}
        source, shared = match.call, match.tokens
        if index in self._hashes:
            source, shared = index, call.length
        known = self._hashes.get(source, [])[: max(shared - lookahead, 0) // unit]

        def hash_the_rest(request: Any) -> list[bytes]:
            if not request.block_hashes:
                request.block_hashes.extend(known)
            return simulator.hasher(request)

        prompt = tokens_of(call.prompt)
        prompt[list(call.message_ends)] = _END_OF_TURN
        sampling = {"stop_token_ids": [_END_OF_TURN]} if call.message_ends else None
        request = simulator.add(
            prompt, call.reply_length, hasher=hash_the_rest, sampling=sampling
        )
        self._hashes[index] = request.block_hashes
        return request
