"""Tells which format a trace has, and yields its requests."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from kvpatch.traffic import block_formats, litellm, server_log, text_formats
from kvpatch.traffic.files import FORMS, BadInput, json_records
from kvpatch.traffic.records import Record, Reply

SESSIONS, MOONCAKE, TEXT = "sessions", "Mooncake's format", "text or token ids"
_TEXT_KEYS = (
    *text_formats.PROMPT_KEYS,
    *text_formats.ENVELOPE_KEYS,
    *text_formats.TRANSCRIPT_KEYS,
    "custom_id",
)


class Reader:
    """Iterates over a trace's requests, in the file's order, as often as asked."""

    def __init__(self, path: Path, block_size: int | None = None) -> None:
        self.path = path
        self.format: str | None = None
        """That of the first record."""
        self.remarks: Counter[str] = Counter()
        """What the last pass left out or simplified, and how often."""
        self.unread: set[str] = set()
        """The fields beside a request that were passed over."""
        self._block_size = block_size
        self._log = server_log.Log(path) if _is_server_log(path) else None
        # A batch's results follow its requests, so they serve from the second pass.
        self._results: dict[str, Reply] = {}

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        """Yield each request with the number of the file's record that holds it."""
        self.remarks.clear()
        for number, found in self._of_log(self._log) if self._log else self._of_json():
            if not isinstance(found, str):
                yield number, found
            elif found.startswith(text_formats._UNREAD):
                self.unread.add(found.removeprefix(text_formats._UNREAD))
            else:
                self.remarks[found] += 1

    def _of_log(self, log: server_log.Log) -> Iterator[tuple[int, Record | str]]:
        self.format = TEXT
        return enumerate(log)

    def _of_json(self) -> Iterator[tuple[int, Record | str]]:
        answered: set[int] = set()
        for number, (line, fields) in enumerate(json_records(self.path)):
            try:
                for found in self._read(fields, line, number, answered):
                    yield number, found
            except (ValueError, msgspec.MsgspecError) as problem:
                raise BadInput(f"{self.path}:{line}", problem) from None
            except RecursionError:
                message = "nested deeper than Python's limit of about 1,000 levels"
                raise BadInput(f"{self.path}:{line}", message) from None

    def _read(
        self, fields: Any, line: int, number: int, answered: set[int]
    ) -> Iterator[Record | str]:
        if isinstance(fields, list) and self.format in (None, TEXT):
            fields = {"token_ids": fields}
        if not isinstance(fields, dict):
            raise ValueError(FORMS)
        self.format = self.format or _format_of(fields)
        if self.format == SESSIONS:
            yield from block_formats.session(fields, line, number, self._block_size)
        elif self.format == MOONCAKE:
            yield block_formats.mooncake(fields, line, self._block_size)
        elif text_formats.is_batch_result(fields):
            self._results[str(fields["custom_id"])] = text_formats.batch_result(fields)
        elif text_formats.is_transcript(fields):
            yield from text_formats.transcript(fields, line, number, answered)
        else:
            result = self._results.get(str(fields.get("custom_id")))
            yield from text_formats.request(fields, line, result)


def _is_server_log(path: Path) -> bool:
    with suppress(BadInput, ValueError):
        for _, fields in json_records(path):
            if (
                isinstance(fields, list)
                or isinstance(fields, dict)
                and _format_of(fields)
            ):
                return False
            break
    return server_log.is_log(path)


def _format_of(fields: dict[str, Any]) -> str:
    if "requests" in fields:
        return SESSIONS
    if "hash_ids" in fields:
        return MOONCAKE
    if any(key in fields for key in _TEXT_KEYS) or litellm.is_record(fields):
        return TEXT
    raise ValueError(
        "a record needs one of `messages`, `prompt`, `body`, `request`, "
        "`conversations`, `prompt_token_ids`, `hash_ids` or `requests`"
    )
