"""The requests of a trace that are replayed, in their order."""

import bisect

from kvpatch.traffic import conversations, formats, log_lines, texts
from kvpatch.traffic.files import BadInput, Ledger
from kvpatch.traffic.options import PARTIAL_BLOCK, Options
from kvpatch.traffic.records import UNNAMED, Record
from kvpatch.traffic.server_log import ServerLog
from kvpatch.traffic.tokenizing import Source

_EVIDENCE = 20_000
"""So many requests from the top show the tail that follow-ups replace."""


class Sample:
    """The first pass keeps no text, and the second reads only what is sampled."""

    def __init__(self, ledger: Ledger, options: Options, source: Source | None) -> None:
        self._options = options
        self._grouping = conversations.Conversations()
        self._entries: list[int] = []
        self._times: list[float] = []
        self.names_conversations = True
        reader: ServerLog | formats.JsonTrace
        if log_lines.is_log(ledger.path):
            reader = ServerLog(ledger)
        else:
            names = source.served_names if source else ()
            reader = formats.JsonTrace(ledger, options.block_size, names)
        for record in reader.scan():
            self._note(record)
        self.format: str = getattr(reader, "format", formats.TEXT)
        if not self._entries:
            wanted = " with hash_ids" if self.format == formats.SESSIONS else ""
            problem = " ".join([f"no request{wanted}.", *ledger.notes()[:1]])
            raise BadInput(ledger.path, problem)

        kept = list(dict.fromkeys(self._entries))[: options.max_records]
        self.entries = len(kept)
        self.requests = bisect.bisect(self._entries, kept[-1])
        numbers = self._grouping.numbers()
        budget = options.max_requests or self.requests
        chosen = conversations.sample(numbers[: self.requests], budget)
        evidence = range(0 if self.format == formats.TEXT else len(numbers))[:_EVIDENCE]
        wanted_entries = {self._entries[index] for index in (*chosen, *evidence)}
        indices = (n for n, x in enumerate(self._entries) if x in wanted_entries)
        found = dict(zip(indices, reader.fetch(wanted_entries), strict=True))
        for index, record in found.items():
            record.session, record.time = numbers[index], self._times[index]

        self.tail = options.tail or 0
        if options.tail is None:
            self.tail = texts.replaced_tail(found.values())
        self.records = [found[index] for index in chosen]
        self._is_staggered = self._stagger()
        self.records.sort(key=lambda record: record.time or 0)

    def _note(self, record: Record) -> None:
        """A request with no time follows the one before."""
        before = self._times[-1] if self._times else 0
        self._times.append(before if record.time is None else record.time)
        self._entries.append(record.entry)
        self._grouping.add(record)
        self.names_conversations &= record.session != UNNAMED

    def _stagger(self) -> bool:
        """Start sessions one after another, if each has a clock of its own."""
        starts = {record.session: record.time for record in reversed(self.records)}
        start_together = len(starts) > 1 and len(set(starts.values())) == 1
        if self.format != formats.SESSIONS or not start_together:
            return False
        for record in self.records:
            delay = record.session * self._options.stagger
            record.time = (record.time or 0) + delay
        return self._options.stagger > 0

    def follows_an_opening(self, record: Record) -> bool | None:
        """Whether a prompt's last block comes right after one that many share."""
        if self.names_conversations:
            return None
        keys = conversations.prefixes(record)
        return len(keys) > 1 and self._grouping.is_opening(keys[-2])

    def notes(self) -> list[str]:
        options, notes = self._options, []
        if len(self.records) < self.requests:
            counts = f"{len(self.records):,} of {self.requests:,}"
            notes.append(f"A sample by conversation: {counts} requests.")
        if self._is_staggered:
            notes.append(f"A session starts every {options.stagger:g} s.")
        if self.format == formats.MOONCAKE:
            notes.append(
                "The format doesn't record what follows a last partial block: "
                f"{PARTIAL_BLOCK[options.partial_block]} (--trace-partial-block)."
            )
        if self.format != formats.TEXT:
            notes.append(
                f"With no text, a follow-up is taken to replace {self.tail} tokens, "
                "and no prompt reuses a reply. "
                f"Replies are cut to {options.max_reply} tokens."
            )
        if (models := len({record.scope.adapter for record in self.records})) > 1:
            notes.append(
                f"Names of models, taken for adapters that share nothing: {models:,}. "
                "Those in --served-model-name are one model."
            )
        return notes
