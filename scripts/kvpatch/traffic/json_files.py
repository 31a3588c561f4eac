"""The records of JSON Lines, of one array or of indented JSON, one at a time."""

import itertools
import json
import re
from collections.abc import Container, Iterator
from decimal import Decimal
from typing import Any

import ijson

from kvpatch.traffic import files
from kvpatch.traffic.files import Ledger

FORMS = "a trace has one JSON object a line, or is one array of them, or vLLM's log"
_PIECE = 1 << 16
_MAX_DEPTH = 200
# A bracket before a number opens a list of token ids, which is a record.
_ARRAY = re.compile(r"\s*\[\s*[\[\]{]")
_INDENTED = re.compile(r"\s*[\[{]\s*\n")
_HALF_A_PAIR = re.compile(r"(?<!\\)\\u[dD][89abAB]\w\w(?=[^\\]|\\[^u])")


def records(
    ledger: Ledger, only: Container[int] | None = None
) -> Iterator[tuple[int, Any]]:
    """Yield each record with its number, and keep the ledger on its first line."""
    first = itertools.islice(files.pieces(ledger.path, _PIECE), 20)
    start = "".join(piece for _, piece in first)
    if _ARRAY.match(start) or _INDENTED.match(start):
        streamed = _Stream(ledger, is_array=bool(_ARRAY.match(start))).records()
        for number, record in enumerate(streamed):
            if only is None or number in only:
                yield number, record
        return
    for number, (line, text) in enumerate(files.numbered_lines(ledger.path)):
        if only is None or number in only:
            ledger.line = line
            yield number, _decoded(text)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"bad JSON ({error.msg.removesuffix(' at')}); {FORMS}"
        ) from None


class _Stream:
    """Feeds ijson no more than a line at a time, so that each event has its line."""

    def __init__(self, ledger: Ledger, is_array: bool) -> None:
        self._ledger = ledger
        self._is_array = is_array
        self._pieces = files.pieces(ledger.path, _PIECE)
        self._line = 1
        self._record_size = 0

    def records(self) -> Iterator[Any]:
        prefix = "item" if self._is_array else ""
        try:
            yield from ijson.items(ijson.parse(self._events()), prefix)
        except (ijson.JSONError, UnicodeDecodeError) as error:
            self._ledger.line = self._line
            problem = str(error).partition("\n")[0].rstrip(".")
            raise ValueError(f"bad JSON ({problem}); {FORMS}") from None

    def read(self, size: int) -> bytes:
        if size == 0:  # ijson asks so whether this gives bytes.
            return b""
        self._line, piece = next(self._pieces, (self._line, ""))
        self._record_size += len(piece)
        if self._record_size > files.MAX_RECORD_MIB << 20:
            raise files.too_long(self._ledger.path, self._ledger.line)
        if _HALF_A_PAIR.search(piece):
            remark = "Lines with half of a surrogate pair, which is read as `?`"
            self._ledger.remark(remark, self._line)
        return piece.encode()

    def _events(self) -> Iterator[tuple[str, Any]]:
        """ijson has no limit for nesting, and its memory grows with the square."""
        depth, of_records = 0, int(self._is_array)
        for event, value in ijson.basic_parse(self, multiple_values=True):
            if depth == of_records:
                self._ledger.line, self._record_size = self._line, 0
            if event in ("start_map", "start_array"):
                depth += 1
            elif event in ("end_map", "end_array"):
                depth -= 1
            if depth > _MAX_DEPTH:
                raise RecursionError
            yield event, float(value) if type(value) is Decimal else value
