"""Reads the user's files piece by piece, and words their faults."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvpatch.errors import Exit, KvpatchError

MAX_RECORD_MIB = 128
_CHUNK = 1 << 20
_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\xfd7zXZ": lzma.open,
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
}
_NOT_TEXT = "not text: save it as UTF-8, plain or compressed with xz, gzip or bzip2"
FORMS = "a trace has one JSON object a line, or is one array of them, or vLLM's log"
# What lies between records: blanks, and the commas and brackets of an array of them.
# A bracket before a number opens a list of token ids, which is a record.
_BETWEEN = re.compile(r"(?:[\s,\]\ufeff\x1a]+|\[(?=\s*[\[\]{]))*")


class BadInput(KvpatchError):
    def __init__(self, place: object, problem: object) -> None:
        super().__init__(Exit.USAGE, f"{place}: {problem}")

    def __reduce__(self) -> tuple[Any, ...]:
        place, _, problem = str(self).partition(": ")
        return BadInput, (place, problem)


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with path.open("rb") as raw:
            data: Any = raw
            for magic, opener in _OPENERS.items():
                if raw.peek(8).startswith(magic):
                    data = opener(raw)
            utf16 = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            encoding = "utf-16" if utf16 else "utf-8"
            with io.TextIOWrapper(data, encoding, errors="replace") as text:
                yield text
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise BadInput(path, getattr(error, "strerror", None) or error) from None


def _too_long(place: str, what: str) -> BadInput:
    return BadInput(
        place, f"this {what} is longer than {MAX_RECORD_MIB} MiB, the limit"
    )


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that isn't blank, from a plain or compressed text file."""
    limit = MAX_RECORD_MIB << 20
    with _opened(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(limit), ""), 1):
            if "\0" in line:
                raise BadInput(f"{path}:{number}", _NOT_TEXT)
            if len(line) == limit:
                raise _too_long(f"{path}:{number}", "line")
            if content := line.strip().strip("\ufeff\x1a"):
                yield number, content


def json_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each record of JSON Lines or of one array, and the line it starts on.

    Only one record is in memory at a time, however long the file's lines are.
    """
    decode = json.JSONDecoder().raw_decode
    with _opened(path) as text:
        buffer, position, line, ended = "", 0, 1, False
        while True:
            between = _BETWEEN.match(buffer, position)
            assert between is not None
            line += between[0].count("\n")
            position = between.end()
            if ended and position == len(buffer):
                return
            try:
                record, end = decode(buffer, position)
            except RecursionError:
                problem = "nested deeper than Python's limit of about 1,000 levels"
                raise BadInput(f"{path}:{line}", problem) from None
            except ValueError as error:
                place = f"{path}:{line}"
                if "\0" in buffer:
                    raise BadInput(place, _NOT_TEXT) from None
                if ended or not _is_cut_short(error):
                    problem = getattr(error, "msg", str(error)).removesuffix(" at")
                    raise BadInput(place, f"bad JSON ({problem}); {FORMS}") from None
                buffer, position = buffer[position:], 0
                if len(buffer) >= MAX_RECORD_MIB << 20:
                    raise _too_long(place, "record") from None
                room = (MAX_RECORD_MIB << 20) - len(buffer)
                more = text.read(min(max(_CHUNK, 3 * len(buffer)), room))
                buffer, ended = buffer + more, not more
            else:
                yield line, record
                line += buffer.count("\n", position, end)
                position = end


def _is_cut_short(error: ValueError) -> bool:
    """Whether the decoder may only have run out of text."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < 16
    )
