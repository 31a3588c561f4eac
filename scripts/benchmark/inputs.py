"""Reads the user's files line by line, and words their faults."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kvpatch.errors import Exit, KvpatchError

_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\xfd7zXZ": lzma.open,
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
}


class BadInput(KvpatchError):
    def __init__(self, place: object, problem: object) -> None:
        super().__init__(Exit.USAGE, f"{place}: {problem}")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that isn't blank, from a plain or compressed text file."""
    number = 0
    try:
        with path.open("rb") as raw:
            data: Any = raw
            for magic, opener in _OPENERS.items():
                if raw.peek(8).startswith(magic):
                    data = opener(raw)
            utf16 = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            encoding = "utf-16" if utf16 else "utf-8"
            with io.TextIOWrapper(data, encoding, errors="replace") as text:
                for number, line in enumerate(text, 1):
                    if "\0" in line:
                        raise BadInput(f"{path}:{number}", "not text: save it as UTF-8")
                    if content := line.strip().strip("\ufeff\x1a"):
                        yield number, content
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        place = f"{path}:{number + 1}" if number else path
        raise BadInput(place, getattr(error, "strerror", None) or error) from None
