"""Reads recorded traffic, in any of the formats, into a workload."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kvpatch.traffic import conversations, formats, rendering, texts, tokenizing
from kvpatch.traffic.calls import Call, Workload
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.options import Options
from kvpatch.traffic.records import Blocks, Record, Reply

_PARTIAL_BLOCK = {
    "continued": "the conversation's next, longer prompt is taken to continue it",
    "own": "only a resend is taken to share it",
    "dropped": "it is cut off",
}
_CUE = 32
"""No template ends a prompt with more tokens of its own."""
_SLACK = 2
"""Tokens by which a reply's count may differ, for how it ended."""
_MOST_NAMES = 12


@dataclass(frozen=True)
class Trace:
    workload: Workload
    sessions: int
    """The file's records that were kept."""
    tail: int
    """Tokens at a prompt's end that its follow-up is taken to replace."""
    format: str
    share: float
    """Of the requests that the sample holds."""
    notes: list[str]
    """What was assumed, sampled or left out, a sentence each."""
    conversations: int = 0
    """Of the requests that were kept."""


def load(
    path: Path, options: Options, source: tokenizing.Source | None = None
) -> Trace:
    """Only a trace that holds text needs the `source` of a tokenizer, and vLLM."""
    if path.exists() and not path.is_file():
        raise BadInput(path, "give a file: a trace is read twice")
    # The first pass keeps no text, so a log of any length can be sampled.
    reader = formats.Reader(path, options.block_size)
    grouping = conversations.Conversations()
    holders = []
    names = source.served_names if source else ()
    for holder, record in reader:
        holders.append(holder)
        grouping.add(_unaliased(record, names))
    if not holders:
        wanted = " with hash_ids" if reader.format == formats.SESSIONS else ""
        reasons = "".join(f". {remark}" for remark in list(reader.remarks)[:1])
        raise BadInput(path, f"no request{wanted}{reasons}")
    first = set(list(dict.fromkeys(holders))[: options.max_records])
    all_numbers = grouping.numbers()
    numbers = all_numbers[: sum(holder in first for holder in holders)]
    chosen = set(conversations.sample(numbers, options.max_requests or len(numbers)))

    # Block ids are small, and all of them are evidence of the replaced tail.
    is_text = reader.format == formats.TEXT
    requests = {
        index: (number, _unaliased(record, names))
        for index, (number, record) in enumerate(
            zip(all_numbers, _timed(reader), strict=False)
        )
        if index in chosen or not is_text
    }
    tail = options.tail
    if tail is None:
        tail = texts.replaced_tail(list(requests.values()))
    kept = [requests[index] for index in sorted(chosen)]

    notes = []
    if len(kept) < len(numbers):
        notes.append(
            f"A sample by conversation: {len(kept):,} of {len(numbers):,} requests."
        )
    if reader.format == formats.SESSIONS and _start_together(kept) and options.stagger:
        notes.append(f"A session starts every {options.stagger:g} s.")
        kept = list(_staggered(kept, options.stagger))
    kept.sort(key=lambda request: request[1].time or 0)

    rendered = rendering.render(path, source, kept)
    writer = _Writer(path, options, rendered, tail, grouping)
    calls = tuple(writer.calls(kept))
    if 2 * len(calls) < len(kept):
        line, reason, _ = max(writer.refusals.values(), key=lambda row: row[2])
        raise BadInput(
            f"{path}:{line}",
            f"with these flags vLLM refuses {len(kept) - len(calls):,} of "
            f"{len(kept):,} requests, as it does this one: {reason}",
        )
    workload = Workload("trace", calls)
    count = len({call.session for call in calls})
    if is_text and any(record.session is None for _, record in kept):
        count = conversations._count(workload, writer.endings)
    if reader.format == formats.MOONCAKE:
        notes.append(
            "The format doesn't record what follows a last partial block: "
            f"{_PARTIAL_BLOCK[options.partial_block]} (--trace-partial-block)."
        )
    if not is_text:
        notes.append(
            f"With no text, a follow-up is taken to replace {tail} tokens, and no "
            f"prompt reuses a reply. Replies are cut to {options.max_reply} tokens."
        )
    models = {r.scope[0] for _, r in kept if is_text and isinstance(r.scope, tuple)}
    if len(models) > 1:
        notes.append(
            f"Names of models, taken for adapters that share nothing: {len(models):,}. "
            "Those in --served-model-name are one model."
        )
    notes += writer.notes(reader.remarks, reader.unread)
    assert reader.format is not None
    return Trace(
        workload,
        len(first),
        tail,
        reader.format,
        len(kept) / len(numbers),
        notes,
        count,
    )


def _unaliased(record: Record, names: tuple[str, ...]) -> Record:
    if isinstance(record.scope, tuple) and record.scope[0] in names:
        return replace(record, scope=(str(None), *record.scope[1:]))
    return record


def _timed(reader: formats.Reader) -> Iterator[Record]:
    """A request with no time follows the one before."""
    time = 0.0
    for _, record in reader:
        time = time if record.time is None else record.time
        yield replace(record, time=time)


def _start_together(requests: list[tuple[int, Record]]) -> bool:
    """Whether each of several sessions has a clock of its own."""
    starts = {number: record.time for number, record in reversed(requests)}
    return len(starts) > 1 and len(set(starts.values())) == 1


def _staggered(
    requests: list[tuple[int, Record]], seconds: float
) -> Iterator[tuple[int, Record]]:
    for number, record in requests:
        yield number, replace(record, time=(record.time or 0) + number * seconds)


class _Writer:
    """Makes a call of each record."""

    def __init__(
        self,
        path: Path,
        options: Options,
        rendered: rendering.Rendered,
        tail: int,
        grouping: conversations.Conversations,
    ) -> None:
        self.remarks: Counter[str] = Counter()
        self.refusals: dict[str, tuple[int, str, int]] = {}
        """For each kind: the first line, vLLM's words there, and how many there are."""
        self.endings: list[list[int]] = []
        """Each prompt's last token ids."""
        self._miscounted: list[tuple[int, int, int]] = []
        self._path = path
        self._options = options
        self._rendered = rendered
        self._texts = texts.Texts(tail)
        self._grouping = grouping

    def calls(self, requests: list[tuple[int, Record]]) -> Iterator[Call]:
        for index, (number, record) in enumerate(requests):
            if isinstance(record.prompt, Blocks):
                yield self._of_blocks(record.prompt, record, number)
                continue
            found = self._rendered.ids.pop(index, (record.prompt, None))
            if isinstance(found, str):
                kind = re.sub(r"\d+|`.*?`|'.*?'", "", found)[:60]
                line, reason, count = self.refusals.get(kind, (record.line, found, 0))
                self.refusals[kind] = line, reason, count + 1
            else:
                yield self._of_ids(*found, record, number)

    def notes(self, remarks: Counter[str], unread: set[str]) -> list[str]:
        notes, unread = list(self._rendered.notes), unread | self._rendered.ignored
        if self._miscounted:
            line, ours, theirs = self._miscounted[0]
            notes.append(
                "Prompts whose length is not what the log's `usage` says: "
                f"{len(self._miscounted):,}. That of line {line} has {ours:,} tokens, "
                f"not {theirs:,}. The server had another model or other flags, or the "
                "log lacks part of the request, so the hits may be wrong."
            )
        for line, reason, count in self.refusals.values():
            notes.append(
                f"Requests that vLLM refuses, left out: {count:,}. "
                f"Line {line}: {reason[:200]}"
            )
        if unread:
            names = sorted(name[:40] for name in unread)
            names[_MOST_NAMES:] = ["and more"] * (len(names) > _MOST_NAMES)
            notes.append(f"Fields that vLLM would not read: {', '.join(names)}.")
        remarks = remarks + self._rendered.remarks + self.remarks
        return notes + [f"{remark}: {count:,}." for remark, count in remarks.items()]

    def _of_blocks(self, prompt: Blocks, record: Record, number: int) -> Call:
        whole = prompt.length // prompt.block_size
        continued = True
        if record.session is None and len(prompt.ids) > whole:
            *_, (parent, _, _) = conversations.prefixes(record)
            # What follows a common opening comes from another conversation.
            continued = not self._grouping.is_opening(parent)
            continued &= self._options.partial_block == "continued"
            if self._options.partial_block == "dropped" and whole:
                prompt = replace(prompt, length=whole * prompt.block_size)
        runs = self._texts.of_blocks(prompt, record.scope, continued)
        length = min(record.reply.length or 1, self._options.max_reply)
        return Call(runs, self._texts.new(length), number)

    def _of_ids(self, ids: Any, reply: Any, record: Record, number: int) -> Call:
        if not len(ids):
            raise BadInput(f"{self._path}:{record.line}", "the prompt has no token")
        self.endings.append(list(ids[-_CUE:]))
        logged = record.reply.prompt_length
        if logged and logged != len(ids):
            self._miscounted.append((record.line, len(ids), logged))
        counted = record.reply.length
        if isinstance(record.reply.content, list):
            reply = record.reply.content
        if not reply or _is_not_all(reply, record.reply, logged == len(ids)):
            self.remarks["Replies whose text is not in the log, so never reused"] += 1
            unknown = self._texts.new(counted or self._options.max_reply)
            return Call(self._texts.of_ids(ids, record.scope), unknown, number)
        if counted and logged == len(ids):
            reply = reply[:counted]
        runs = self._texts.of_ids(np.concatenate([ids, reply]), record.scope)
        prompt, (*start, end) = texts.split(runs, len(ids))
        return Call(prompt, end, number, tuple(start))


def _is_not_all(ids: list[int], reply: Reply, same_tokenizer: bool) -> bool:
    """Whether the log's count shows that the model wrote other tokens than these."""
    if reply.length and same_tokenizer:
        return abs(reply.length - len(ids)) > _SLACK
    # A reply much longer than its text began with reasoning that the log hides.
    return (reply.length or 0) > 2 * len(ids) + 16
