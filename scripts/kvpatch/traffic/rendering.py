"""Renders all the text of a trace, on several cores if there is much of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvpatch import side
from kvpatch.traffic.files import BadInput, Ledger
from kvpatch.traffic.front_end import Refusal
from kvpatch.traffic.records import Blocks, Record, Request
from kvpatch.traffic.tokenizing import Source, Tokenizer

Rendered = dict[int, tuple[Any, Any] | str]
"""By a request's index: the ids of its prompt and reply, or why vLLM refuses it."""
_REQUESTS_FOR_A_PROCESS = 200
"""Fewer would not make up for its loading the tokenizer."""


def render(
    records: Sequence[Record], source: Source | None, ledger: Ledger
) -> tuple[Rendered, list[str]]:
    """Return notes on the tokenizer too. Each record's `session` must be set."""
    if source is None:
        for record in records:
            if isinstance(record.prompt, Request):
                problem = "this holds text: name the model, for its tokenizer"
                raise BadInput(f"{ledger.path}:{record.line}", problem)
        return {}, []
    texts = {index: x for index, x in enumerate(records) if _has_text(x)}
    count = min(len(texts) // _REQUESTS_FOR_A_PROCESS, side.PROCESSES) or 1
    # A conversation stays together, as a request may refer to an earlier response.
    parts: dict[int, dict[int, Record]] = {}
    for index, record in texts.items():
        parts.setdefault((record.session or 0) % count, {})[index] = record

    def work(part: dict[int, Record]) -> tuple[Rendered, Ledger, list[str]]:
        own = Ledger(ledger.path)
        tokenizer = Tokenizer(source, own)
        with own.blaming():
            found = {n: _ids(record, tokenizer, own) for n, record in part.items()}
        return found, own, tokenizer.notes

    rendered: Rendered = {}
    notes: list[str] = []
    # In forks, as vLLM's renderer has threads and this process may fork again.
    for found, own, notes in side.map_in_forks(work, list(parts.values())):  # noqa: B007
        rendered |= found
        ledger.merge(own)
    return rendered, notes


def _has_text(record: Record) -> bool:
    is_text = isinstance(record.reply.content, str)
    return isinstance(record.prompt, Request) or is_text


def _ids(record: Record, tokenizer: Tokenizer, ledger: Ledger) -> tuple[Any, Any] | str:
    assert not isinstance(record.prompt, Blocks)
    ledger.line = record.line
    try:
        prompt, reply = tokenizer.encode(record.prompt, record.reply)
    except Refusal as reason:
        return str(reason)
    return np.array(prompt, np.int32), reply
