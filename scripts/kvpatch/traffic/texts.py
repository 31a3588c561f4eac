"""Turns recorded prompts into runs that share exactly what the prompts share."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvpatch.traffic.calls import Run, merged
from kvpatch.traffic.records import Blocks, Record

# Fewer follow-ups than this show no pattern.
_LEAST_EVIDENCE = 5


@dataclass
class _Stretch:
    """Token ids that were first seen together, and where other texts leave them."""

    token: int
    ids: Any
    branches: dict[tuple[int, int], "_Stretch"] = field(default_factory=dict)
    """By the offset at which a text leaves, then by the id that it has there."""


class Texts:
    def __init__(self, tail: int = 0) -> None:
        """`tail` is the tokens at a prompt's end that its follow-up replaces."""
        self._tail = tail
        self._tokens = itertools.count(1)
        self._roots: dict[Hashable, _Stretch] = {}
        # These are keyed by the block before. A scope stands before its first blocks.
        self._blocks: dict[tuple[Hashable, int | str], tuple[int, int]] = {}
        self._endings: dict[tuple[Hashable, int, object], tuple[Run, ...]] = {}
        self._unfinished: dict[Hashable, Run] = {}

    def new(self, length: int) -> Run:
        return next(self._tokens), length

    def of_ids(self, ids: Sequence[int], scope: Hashable) -> tuple[Run, ...]:
        rest = np.asarray(ids, np.int32)
        stretch = self._roots.setdefault(scope, _Stretch(0, rest[:0].copy()))
        runs, shared = [], 0
        while len(rest):
            place = shared, int(rest[0])
            if place not in stretch.branches:
                stretch.branches[place] = _Stretch(next(self._tokens), rest.copy())
            stretch = stretch.branches[place]
            both = min(len(rest), len(stretch.ids))
            differences = np.flatnonzero(rest[:both] != stretch.ids[:both])
            shared = int(differences[0]) if len(differences) else both
            runs.append((stretch.token, shared))
            rest = rest[shared:]
        return tuple(runs)

    def of_blocks(
        self, prompt: Blocks, scope: Hashable, continued: bool = True
    ) -> tuple[Run, ...]:
        """With `continued`, the next prompt to go past the last block shares it."""
        whole, rest = divmod(prompt.length, prompt.block_size)
        parent: Hashable = (scope,)
        runs: list[Run] = []
        token = None
        for name in prompt.ids[:whole]:
            block = self._blocks.get((parent, name))
            if block is None:
                # All of a prompt's new blocks are one run.
                token = token or (self._unfinished.pop(parent, None) or self.new(0))[0]
                block = self._blocks[parent, name] = len(self._blocks), token
            parent = block[0]
            runs.append((block[1], prompt.block_size))
        if rest:
            key = parent, rest, tuple(prompt.ids[whole:])
            if key not in self._endings:
                ending = self._ending(parent, rest) if continued else (self.new(rest),)
                self._endings[key] = ending
            runs += self._endings[key]
        return merged(runs)

    def _ending(self, parent: Hashable, length: int) -> tuple[Run, ...]:
        token, earlier = self._unfinished.get(parent, (0, length))
        if earlier >= length:
            token, _ = self.new(0)
        self._unfinished[parent] = token, length
        kept = max(length - self._tail, 0)
        return (token, kept), self.new(length - kept)


def split(runs: Sequence[Run], length: int) -> tuple[tuple[Run, ...], tuple[Run, ...]]:
    """Return the first `length` tokens, and the others."""
    before, after = [], []
    for token, count in runs:
        taken = min(count, length)
        length -= taken
        before.append((token, taken))
        after.append((token, count - taken))
    return merged(before), merged(after)


def replaced_tail(records: Iterable[Record]) -> int:
    """Find how many tokens at a prompt's end the next prompt usually replaces.

    If that is n, a prompt that ends fewer than n tokens past a block loses the block.
    """
    followed: Counter[int] = Counter()
    lost: Counter[int] = Counter()
    last: dict[int, Blocks] = {}
    for record in records:
        conversation, after = record.session, record.prompt
        if not isinstance(after, Blocks):
            continue
        before = last.get(conversation)
        last[conversation] = after
        if before is None:
            continue
        whole, rest = divmod(before.length, before.block_size)
        same_start = before.ids[: whole - 1] == after.ids[: whole - 1]
        if 0 < whole <= len(after.ids) and same_start:
            followed[rest] += 1
            lost[rest] += before.ids[whole - 1] != after.ids[whole - 1]
    tail = 0
    while followed[tail] >= _LEAST_EVIDENCE and 2 * lost[tail] > followed[tail]:
        tail += 1
    return tail
