"""Exit codes, and the errors that carry them."""

import sys
from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    DIFFERS = 1
    USAGE = 2
    UNSUPPORTED = 3
    CONFLICT = 4
    ENVIRONMENT = 5
    BAD_SERIES = 6
    UNKNOWN = 7
    INTERRUPTED = 130


class KvpatchError(Exception):
    """A failure whose message is one line that says what to do."""

    code: Exit


class UsageError(KvpatchError):
    code = Exit.USAGE


class Unsupported(KvpatchError):
    code = Exit.UNSUPPORTED


class Conflict(KvpatchError):
    code = Exit.CONFLICT


class Unavailable(KvpatchError):
    code = Exit.ENVIRONMENT


class BadSeries(KvpatchError):
    code = Exit.BAD_SERIES


class Undecided(KvpatchError):
    code = Exit.UNKNOWN


def note(message: str) -> None:
    """Report progress on stderr, so that stdout holds only the result."""
    print(f"kvpatch: {message}", file=sys.stderr, flush=True)
