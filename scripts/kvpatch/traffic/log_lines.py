"""The lines of a vLLM server's log, however they were collected."""

import contextlib
import itertools
import json
import re
from pathlib import Path

from kvpatch.traffic.files import BadInput, pieces

UNQUOTED = "[^'\"]*?"
"""Matches up to a message of vLLM's own. What a user wrote follows a quote."""
_SNIFFED_LINES = 1000
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_SOURCE = re.compile(r"\[[\w./]+\.py:\d+\] ")
_BARE = "Request ", "Received request ", "Generated response "
_MARK = re.compile(rf"{UNQUOTED}({_SOURCE.pattern}|Received request |KV cache layout:)")
_OF_A_JSON_FORMATTER = re.compile(r'\{[^{]*"name": "vllm\.')


def is_log(path: Path) -> bool:
    """Refuses what can't be a trace at all."""
    if not path.is_file():
        problem = "give a file: a trace is read twice"
        raise BadInput(path, problem if path.exists() else "there is no such file")
    start = itertools.islice(pieces(path, 1 << 16), _SNIFFED_LINES)
    for _, parts in itertools.groupby(start, lambda piece: piece[0]):
        _, line = next(parts)
        if _OF_A_JSON_FORMATTER.match(line) or _MARK.match(_plain(line)[:500]):
            return True
    return False


def _plain(line: str) -> str:
    """A formatter may write JSON, and a container's runtime may wrap that again."""
    while line.startswith("{"):
        fields = {}
        with contextlib.suppress(ValueError, RecursionError):
            fields = json.loads(line)
        line = str(fields.get("log") or fields.get("message") or "")
    return _COLOUR.sub("", line) if "\x1b" in line else line


def message(line: str) -> str:
    """Take off what a formatter, a terminal or a container's runtime has added."""
    line = _plain(line)
    source = None if line.startswith(_BARE) else _SOURCE.search(line)
    return line[source.end() if source else 0 :].strip()
