"""Reads recorded traffic, in any of the formats, into a workload."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kvpatch.traffic import conversations, formats, texts, tokenizing
from kvpatch.traffic.calls import Call, Workload
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.options import Options
from kvpatch.traffic.records import Blocks, Record

_PARTIAL_BLOCK = {
    "continued": "the conversation's next, longer prompt is taken to continue it",
    "own": "only a resend is taken to share it",
    "dropped": "it is cut off",
}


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


def load(
    path: Path, options: Options, source: tokenizing.Source | None = None
) -> Trace:
    """Only a trace that holds text needs the `source` of a tokenizer."""
    if path.exists() and not path.is_file():
        raise BadInput(path, "give a file: a trace is read twice")
    # The first pass keeps no text, so a log of any length can be sampled.
    reader = formats.Reader(path, options.block_size)
    grouping = conversations.Conversations()
    holders = []
    for holder, record in reader:
        holders.append(holder)
        grouping.add(record)
    if not holders:
        wanted = " with hash_ids" if reader.format == formats.SESSIONS else ""
        raise BadInput(path, f"no request{wanted}")
    first = set(list(dict.fromkeys(holders))[: options.max_records])
    all_numbers = grouping.numbers()
    numbers = all_numbers[: sum(holder in first for holder in holders)]
    chosen = set(conversations.sample(numbers, options.max_requests or len(numbers)))

    # Block ids are small, and all of them are evidence of the replaced tail.
    is_text = reader.format == formats.TEXT
    requests = {
        index: (number, record)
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

    writer = _Writer(path, options, source, tail, grouping)
    calls = tuple(writer.calls(kept))
    if not calls:
        raise BadInput(path, f"no request is left. {next(iter(writer.remarks))}")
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
    remarks = reader.remarks + writer.remarks
    notes += [f"{remark}: {count:,}." for remark, count in remarks.items()]
    assert reader.format is not None
    return Trace(
        Workload("trace", calls),
        len(first),
        tail,
        reader.format,
        len(kept) / len(numbers),
        notes,
    )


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
        source: tokenizing.Source | None,
        tail: int,
        grouping: conversations.Conversations,
    ) -> None:
        self.remarks: Counter[str] = Counter()
        self._path = path
        self._options = options
        self._source = source
        self._texts = texts.Texts(tail)
        self._grouping = grouping

    @cached_property
    def _tokenizer(self) -> tokenizing.Tokenizer:
        if self._source is None:
            raise ValueError("this holds text: name the model, for its tokenizer")
        return tokenizing.Tokenizer(self._source)

    def calls(self, requests: list[tuple[int, Record]]) -> Iterator[Call]:
        for number, record in requests:
            try:
                if isinstance(record.prompt, Blocks):
                    yield self._of_blocks(record.prompt, record, number)
                elif isinstance(record.prompt, list):
                    yield self._of_ids(record.prompt, None, record, number)
                else:
                    ids, reply = self._tokenizer.encode(record.prompt, record.reply)
                    yield self._of_ids(ids, reply, record, number)
            except tokenizing.TemplateRefusal as reason:
                remark = f"Requests that the chat template refuses ({reason}), left out"
                self.remarks[remark] += 1
            except ValueError as problem:
                raise BadInput(f"{self._path}:{record.line}", problem) from None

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
            raise ValueError("the prompt has no token")
        if isinstance(record.reply.content, list):
            reply = record.reply.content
        counted = record.reply.length
        # A reply much longer than its text began with reasoning that the log hides.
        if reply is None or not len(reply) or (counted or 0) > 2 * len(reply) + 16:
            self.remarks["Replies whose text is not in the log, so never reused"] += 1
            unknown = self._texts.new(counted or self._options.max_reply)
            return Call(self._texts.of_ids(ids, record.scope), unknown, number)
        runs = self._texts.of_ids(np.concatenate([ids, reply]), record.scope)
        prompt, (*start, end) = texts.split(runs, len(ids))
        return Call(prompt, end, number, tuple(start))
