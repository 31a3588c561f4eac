"""Released names of what is now in `kvpatch.traffic.trace`."""

from pathlib import Path

from kvpatch.traffic import trace
from kvpatch.traffic.options import Options
from kvpatch.traffic.trace import Trace

__all__ = ["Trace", "load"]


def load(
    path: Path,
    max_reply: int,
    block: int | None = None,
    sessions: int | None = None,
    tail: int | None = None,
) -> Trace:
    return trace.load(path, Options(max_reply, block, sessions, None, tail, "own", 0))
