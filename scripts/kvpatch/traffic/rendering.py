"""Renders all the text of a trace, on several cores if there is much of it."""

import multiprocessing
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kvpatch.traffic import tokenizing
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.records import Blocks, Record

_REQUESTS_FOR_A_PROCESS = 200
"""Fewer would not make up for its loading the tokenizer."""
_MAX_PROCESSES = 8


@dataclass
class Rendered:
    ids: dict[int, tuple[Any, Any] | str] = field(default_factory=dict)
    """By a request's index: its prompt and its reply, or why vLLM refuses it."""
    remarks: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    ignored: set[str] = field(default_factory=set)


def render(
    path: Path, source: tokenizing.Source | None, requests: Sequence[tuple[int, Record]]
) -> Rendered:
    """Each request comes with the number of its conversation."""
    texts = [
        (number, index, record)
        for index, (number, record) in enumerate(requests)
        if not isinstance(record.prompt, Blocks | list)
    ]
    if not texts:
        return Rendered()
    if source is None:
        problem = "this holds text: name the model, for its tokenizer"
        raise BadInput(f"{path}:{texts[0][2].line}", problem)
    count = len(texts) // _REQUESTS_FOR_A_PROCESS
    count = max(min(count, os.cpu_count() or 1, _MAX_PROCESSES), 1)
    # A conversation stays together, as a request may refer to an earlier response.
    parts: dict[int, dict[int, Record]] = {}
    for number, index, record in texts:
        parts.setdefault(number % count, {})[index] = record
    if len(parts) == 1:
        return _render(path, source, *parts.values())
    with ProcessPoolExecutor(len(parts), multiprocessing.get_context("fork")) as forks:
        futures = [forks.submit(_render, path, source, x) for x in parts.values()]
        whole, *others = (future.result() for future in futures)
    for other in others:
        whole.ids |= other.ids
        whole.remarks += other.remarks
        whole.ignored |= other.ignored
    return whole


def _render(
    path: Path, source: tokenizing.Source, records: dict[int, Record]
) -> Rendered:
    tokenizer = tokenizing.Tokenizer(source)
    found = Rendered({}, tokenizer.remarks, tokenizer.notes, tokenizer.ignored)
    for index, record in records.items():
        assert not isinstance(record.prompt, Blocks | list)
        try:
            ids, reply = tokenizer.encode(record.prompt, record.reply)
            found.ids[index] = np.array(ids, np.int32), reply
        except tokenizing.TemplateRefusal as reason:
            found.ids[index] = str(reason)
        except ValueError as problem:
            raise BadInput(f"{path}:{record.line}", problem) from None
    return found
