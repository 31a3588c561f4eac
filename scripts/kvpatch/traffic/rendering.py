"""Turns the text of a trace into token ids, on several cores if there is much."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvpatch import side
from kvpatch.traffic.files import BadInput, Ledger
from kvpatch.traffic.front_end import Refusal
from kvpatch.traffic.records import Record, Request
from kvpatch.traffic.tokenizing import Source, Tokenizer

_REQUESTS_FOR_A_PROCESS = 200
"""Fewer would not make up for its loading the tokenizer."""


def render(
    records: Sequence[Record], source: Source | None, ledger: Ledger
) -> tuple[list[Record], set[int]]:
    """Return the records that vLLM accepts, with ids for prompts and replies.

    The ids that end a message come with them, where a tokenizer was loaded.
    """
    texts = [index for index, x in enumerate(records) if _has_text(x, source)]
    if not texts:
        return list(records), set()
    if source is None:
        problem = "this holds text: name the model, for its tokenizer"
        raise BadInput(f"{ledger.path}:{records[texts[0]].line}", problem)
    count = min(len(texts) // _REQUESTS_FOR_A_PROCESS, side.PROCESSES) or 1

    def work(part: int) -> tuple[dict[int, Any], Ledger, list[int]]:
        own, found = Ledger(ledger.path), dict[int, Any]()
        tokenizer = Tokenizer(source, own)
        with own.blaming():
            # A conversation stays together, as a request may refer to a response.
            for index in (n for n in texts if records[n].session % count == part):
                own.line = records[index].line
                try:
                    prompt, reply = tokenizer.encode(records[index])
                    found[index] = np.array(prompt, np.int32), reply
                except Refusal as reason:
                    found[index] = str(reason)
        return found, own, tokenizer.end_tokens

    refusals, end_tokens = {}, set()
    # In forks, as vLLM's renderer has threads and this process may fork again.
    for found, own, ends in side.map_in_forks(work, range(count)):
        ledger.merge(own)
        end_tokens.update(ends)
        for index, ids in found.items():
            if isinstance(ids, str):
                refusals[index] = records[index].line, ids
            else:
                records[index].prompt, records[index].reply.content = ids
    _count_refusals(sorted(refusals.values()), len(records), ledger)
    return [x for index, x in enumerate(records) if index not in refusals], end_tokens


def _has_text(record: Record, source: Source | None) -> bool:
    """A reply of text to a prompt of ids can be done without."""
    has_reply = source is not None and isinstance(record.reply.content, str)
    return isinstance(record.prompt, Request) or has_reply


def _count_refusals(
    refusals: list[tuple[int, str]], total: int, ledger: Ledger
) -> None:
    by_kind: dict[str, list[tuple[int, str]]] = {}
    for line, reason in refusals:
        kind = re.sub(r"\d+|`.*?`|'.*?'", "", reason)[:60]
        by_kind.setdefault(kind, []).append((line, reason))
    for (line, reason), *others in sorted(by_kind.values(), key=len, reverse=True):
        if 2 * len(refusals) > total:
            raise BadInput(
                f"{ledger.path}:{line}",
                f"with these flags vLLM refuses {len(refusals):,} of {total:,} "
                f"requests, as it does this one: {reason}",
            )
        ledger.assumptions.append(
            f"Requests that vLLM refuses, left out: {1 + len(others):,}. "
            f"Line {line}: {reason[:200]}"
        )
