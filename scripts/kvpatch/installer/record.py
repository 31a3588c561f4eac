"""The records that `apply` leaves for `revert`: JSON with a format version."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from kvpatch.errors import Conflict, Unsupported

FORMAT = 1

T = TypeVar("T")


def dump_record(fields: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **fields}, indent=2).encode() + b"\n"


def text(value: object) -> str:
    """Return a field that must be a string."""
    if not isinstance(value, str):
        raise TypeError(value)
    return value


def load_record(path: Path, parse: Callable[[dict[str, Any]], T]) -> T | None:
    """Return the parsed record at `path`, or None if there is none."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT:
            raise Unsupported(
                f"{path} has format {fields['format']}, and this kvpatch reads "
                f"{FORMAT}: upgrade kvpatch"
            )
        return parse(fields)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Conflict(
            f"{path} is damaged: delete {path.parent}, and reinstall vLLM "
            "if it is not a git checkout"
        ) from error
