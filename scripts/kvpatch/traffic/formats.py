"""Tells which format a trace of JSON has, and yields its requests."""

from collections.abc import Collection, Iterator
from typing import Any

from kvpatch.traffic import batches, block_formats, json_files, litellm, text_formats
from kvpatch.traffic.files import Ledger
from kvpatch.traffic.records import Fields, Record

SESSIONS, MOONCAKE, TEXT = "sessions", "Mooncake's format", "text or token ids"
_TEXT_KEYS = {*text_formats.REQUEST_KEYS, *text_formats.TRANSCRIPT_KEYS, "custom_id"}


class JsonTrace:
    def __init__(
        self, ledger: Ledger, block_size: int | None, served_names: Collection[str]
    ) -> None:
        self.format: str | None = None
        """That of the first record."""
        self._ledger = ledger
        self._block_size = block_size
        self._texts = text_formats.TextRecords(served_names)
        self._pairs = batches.Pairs()

    def scan(self) -> Iterator[Record]:
        """Yield every request. That of a batch lacks its reply."""
        for entry, found in json_files.records(self._ledger):
            fields = self._as_fields(found)
            if self.format == TEXT and "custom_id" in fields:
                self._pairs.add(fields, entry, self._ledger)
                if batches.is_result(fields):
                    continue
            yield from self._read(fields, entry, self._ledger)
        self._pairs.count_strays(self._ledger)

    def fetch(self, entries: Collection[int]) -> Iterator[Record]:
        """Yield the requests of those records, and decode no others."""
        ledger = Ledger(self._ledger.path)  # The scan has made the remarks.
        result_of = self._pairs.result_of
        wanted = {*entries, *(result_of[n] for n in entries if n in result_of)}
        found = {n: (ledger.line, x) for n, x in json_files.records(ledger, wanted)}
        for entry in sorted(entries):
            self._ledger.line, fields = found.pop(entry)
            if entry in result_of:
                fields |= batches.response(found[result_of[entry]][1])
            yield from self._read(self._as_fields(fields), entry, ledger)

    def _as_fields(self, found: Any) -> Fields:
        if isinstance(found, list) and self.format in (None, TEXT):
            found = {"token_ids": found}
        if not isinstance(found, dict):
            raise ValueError(json_files.FORMS)
        self.format = self.format or _format_of(found)
        return found

    def _read(self, fields: Fields, entry: int, ledger: Ledger) -> Iterator[Record]:
        records: Iterator[Record]
        if self.format == SESSIONS:
            records = block_formats.session(fields, entry, self._block_size, ledger)
        elif self.format == MOONCAKE:
            records = block_formats.mooncake(fields, self._block_size)
        elif litellm.is_record(fields):
            logged = litellm.as_logged(fields, ledger)
            records = self._texts.read(logged, entry, ledger) if logged else iter(())
        elif "custom_id" in fields:
            records = self._texts.read(batches.as_logged(fields), entry, ledger)
        else:
            records = self._texts.read(fields, entry, ledger)
        for record in records:
            record.entry, record.line = entry, self._ledger.line
            yield record


def _format_of(fields: Fields) -> str:
    if "custom_id" in str(fields.get("requests"))[:1000]:
        raise ValueError("write a batch's requests one a line: jq -c '.requests[]'")
    if "requests" in fields:
        return SESSIONS
    if "hash_ids" in fields:
        return MOONCAKE
    if not _TEXT_KEYS.isdisjoint(fields) or litellm.is_record(fields):
        return TEXT
    raise ValueError(
        "a record needs one of `messages`, `prompt`, `body`, `request`, "
        "`conversations`, `prompt_token_ids`, `hash_ids` or `requests`"
    )
