"""Opens the user's files, and keeps account of what is wrong or left out in them."""

import bz2
import gzip
import lzma
import textwrap
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from kvpatch.errors import UsageError

MAX_RECORD_MIB = 128
_OPENERS: dict[bytes, Callable[..., TextIO]] = {
    b"\xfd7zXZ": lzma.open,
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"": open,
}
_NOT_TEXT = "not UTF-8: save it so, plain or compressed with xz, gzip or bzip2"


class BadInput(UsageError):
    """Takes the place, and then the problem."""

    def __init__(self, *parts: object) -> None:
        super().__init__(": ".join(map(str, parts)))


class Ledger:
    """The line of a file that is being worked on, and the remarks made so far."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line = 0
        self.assumptions: list[str] = []
        self.unread: set[str] = set()
        """The names of fields that were passed over."""
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, tuple[int, str]] = {}

    def remark(
        self, remark: str, line: int | None = None, count: int = 1, detail: str = ""
    ) -> None:
        """Count what is left out or simplified. The first one's `detail` is kept."""
        this = line or self.line, detail
        self._counts[remark] += count
        self._firsts[remark] = min(this, self._firsts.get(remark, this))

    def merge(self, other: "Ledger") -> None:
        self.assumptions += other.assumptions
        self.unread |= other.unread
        for remark, (line, detail) in other._firsts.items():
            self.remark(remark, line, other._counts[remark], detail)

    def notes(self) -> list[str]:
        notes = list(dict.fromkeys(self.assumptions))
        for remark, (line, detail) in self._firsts.items():
            count = self._counts[remark]
            notes.append(f"{remark}: {count:,}, from line {line}. {detail}".strip())
        if names := textwrap.shorten(", ".join(sorted(self.unread)), 300):
            notes.append(f"Fields that vLLM would not read: {names}.")
        return notes

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Refuse the file, with the line, if what is read from it is bad."""
        try:
            yield
        except ValueError as problem:
            raise BadInput(f"{self.path}:{self.line}", problem) from None
        except RecursionError:
            message = "this record is nested too deeply"
            raise BadInput(f"{self.path}:{self.line}", message) from None


def pieces(path: Path, most: int) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, in pieces of at most so many characters."""
    number = 1
    try:
        with path.open("rb") as raw:
            start = raw.read(8)
        opener = next(_OPENERS[magic] for magic in _OPENERS if start.startswith(magic))
        with opener(path, "rt", encoding="utf-8-sig", newline="\n") as text:
            while piece := text.readline(most):
                yield number, piece
                number += piece.endswith("\n")
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)
        raise BadInput(f"{path}:{number}", _NOT_TEXT) from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise BadInput(path, getattr(error, "strerror", None) or error) from None


def too_long(path: Path, line: int) -> BadInput:
    problem = f"this record is longer than {MAX_RECORD_MIB} MiB, the limit"
    return BadInput(f"{path}:{line}", problem)


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that isn't blank."""
    limit = MAX_RECORD_MIB << 20
    for number, line in pieces(path, limit):
        if len(line) == limit:
            raise too_long(path, number)
        if not line.isspace():
            yield number, line
