"""Read the hand-edited text files under patches/: `pins` and `series`."""

import codecs
from pathlib import Path

from kvpatch.errors import Exit, KvpatchError


def read_lines(path: Path) -> list[str]:
    """Return the lines of a file as any editor may have saved it."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return []
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise KvpatchError(Exit.BAD_SERIES, f"{path} is not text: save it as UTF-8")
    return text.removesuffix("\x1a").splitlines()


def content(line: str) -> str:
    """Return a line without its comment and outer blanks."""
    return line.partition("#")[0].strip()


def read_rows(path: Path) -> list[tuple[int, str]]:
    """Return the number and content of each line that has content."""
    lines = enumerate(map(content, read_lines(path)), 1)
    return [(number, line) for number, line in lines if line]
