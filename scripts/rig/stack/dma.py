"""CUDA's copy engine for the offload connectors: plain copies, made late.

A copy runs only when something waits for it, or has asked about it several times.
So a block that is read or reused before its transfer has ended gives wrong output.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_POLLS = 3
"""An event's copies are made when it is queried for this many times."""

lose_loads = False
"""For a control: copies from the CPU tier report success, and move nothing."""
num_loads = 0


class _Copy:
    def __init__(self, move: Callable[[], object], is_load: bool) -> None:
        self._move = move
        self._is_load = is_load
        self.done = False

    def finish(self) -> None:
        global num_loads
        if not self.done and not (self._is_load and lose_loads):
            self._move()
            num_loads += self._is_load
        self.done = True


class _Stream:
    """A transfer's stream."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device = torch.device("cpu")
        self.copies: list[_Copy] = []

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def wait_stream(self, other: object) -> None:
        self.copies += _pending(other)

    wait_event = wait_stream

    def record_event(self) -> "_Event":
        event = _Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        for copy in self.copies:
            copy.finish()


class _ComputeStream(_Stream):
    """The model runs at once, so what it waits for is copied at once."""

    def wait_stream(self, other: object) -> None:
        for copy in _pending(other):
            copy.finish()

    wait_event = wait_stream


class _Event(_Stream):
    """What a stream had yet to copy when the event was recorded."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self.copies = _pending(stream)
        self._polls = 0

    def query(self) -> bool:
        self._polls += 1
        if self._polls >= _POLLS:
            self.synchronize()
        return not _pending(self)

    def wait(self, stream: object = None) -> None:
        self.synchronize()

    def elapsed_time(self, end: "_Event") -> float:
        return 1.0


def _pending(queue: object) -> list[_Copy]:
    if isinstance(queue, _Stream):
        return [copy for copy in queue.copies if not copy.done]
    return []


_entered: list[_Stream] = [_ComputeStream()]


@contextmanager
def _enter(stream: _Stream) -> Iterator[None]:
    _entered.append(stream)
    try:
        yield
    finally:
        _entered.pop()


def _swap_blocks(
    sources: Any, targets: Any, sizes: Any, is_src_access_order_any: bool
) -> None:
    """OffloadingConnector's one kernel. It relaxes the order for loads alone."""
    for run in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        move = partial(ctypes.memmove, *run)
        _entered[-1].copies.append(_Copy(move, is_load=is_src_access_order_any))


class _SimpleBackend:
    """Simple CPU offload's DmaCopyBackend, without the thread that calls CUDA."""

    def init(
        self, gpu: Any, cpu: Any, device: Any, loads: _Stream, stores: _Stream
    ) -> None:
        self._routes = {False: (cpu, gpu, loads), True: (gpu, cpu, stores)}

    def launch_copy(
        self,
        src_blocks: list[int],
        dst_blocks: list[int],
        is_store: bool,
        event_idx: int,
        events_list: list[tuple[int, _Event]],
        wait_event: _Event | None = None,
    ) -> None:
        sources, targets, stream = self._routes[is_store]

        def move() -> None:
            for name, source in sources.items():
                targets[name][dst_blocks] = source[src_blocks]

        stream.copies.append(_Copy(move, is_load=not is_store))
        events_list.append((event_idx, stream.record_event()))

    def shutdown(self) -> None:
        pass


def install() -> None:
    from vllm import _custom_ops
    from vllm.platforms import current_platform
    from vllm.v1.simple_kv_offload import worker

    torch.Event = _Event
    for device in (torch.cuda, current_platform):
        device.Stream, device.stream = _Stream, _enter
    for device in (torch.accelerator, current_platform):
        device.current_stream = lambda: _entered[-1]
    _custom_ops.swap_blocks_batch = _swap_blocks
    worker.DmaCopyBackend = _SimpleBackend
