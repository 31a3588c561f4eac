"""Exit codes, and the error that carries one."""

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

    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(message)
        self.code = code


def note(message: str) -> None:
    """Report progress on stderr, so that stdout holds only the result."""
    print(f"kvpatch: {message}", file=sys.stderr, flush=True)
