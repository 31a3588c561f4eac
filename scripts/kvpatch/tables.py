"""Read the text files under patches/."""

from pathlib import Path

from kvpatch.errors import Exit, KvpatchError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise KvpatchError(
            Exit.BAD_SERIES, f"{path} is not UTF-8: save it so"
        ) from None


def read_lines(path: Path) -> list[str]:
    return read_text(path).splitlines() if path.exists() else []


def content(line: str) -> str:
    """Return a line without its comment and outer blanks."""
    return line.partition("#")[0].strip()
