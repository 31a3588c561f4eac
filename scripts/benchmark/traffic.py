"""Requests as runs of equal tokens, and the most that each could reuse."""

import hashlib
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

Run = tuple[int, int]
"""A token and how often it repeats. A text is told from others by its token."""


@dataclass(frozen=True)
class Call:
    """One request. Runs next to each other have different tokens."""

    prompt: tuple[Run, ...]
    reply: Run
    session: int = 0

    @cached_property
    def length(self) -> int:
        return sum(count for _, count in self.prompt)


@dataclass(frozen=True)
class Match:
    """The longest prefix of a prompt that an earlier call computed."""

    tokens: int
    call: int


@dataclass(frozen=True)
class Workload:
    name: str
    calls: tuple[Call, ...]

    @cached_property
    def matches(self) -> list[Match]:
        return longest_matches(self.calls)

    @cached_property
    def limits(self) -> list[int]:
        """The longest possible hits. A prompt's last token is always computed."""
        pairs = zip(self.calls, self.matches, strict=True)
        return [min(match.tokens, call.length - 1) for call, match in pairs]

    @cached_property
    def longest(self) -> int:
        return max(call.length + call.reply[1] for call in self.calls)

    @cached_property
    def digest(self) -> str:
        content = [(call.prompt, call.reply) for call in self.calls]
        return hashlib.sha256(pickle.dumps(content)).hexdigest()


class _Node:
    __slots__ = ("call", "children")

    def __init__(self, call: int) -> None:
        self.call = call
        self.children: dict[int, dict[int, _Node]] = {}
        """By the next run's token, then by its length."""


def longest_matches(calls: Iterable[Call]) -> list[Match]:
    """Match each prompt against all earlier prompts and their replies."""
    root = _Node(0)
    matches = []
    for index, call in enumerate(calls):
        node, shared, source = root, 0, index
        for token, count in call.prompt:
            lengths = node.children.get(token)
            if not lengths:
                break
            if count not in lengths:
                longest = max(lengths)
                shared, source = shared + min(count, longest), lengths[longest].call
                break
            node = lengths[count]
            shared, source = shared + count, node.call
        matches.append(Match(shared, source))
        # A reply's last token is never fed to the model, so it has no KV.
        computed = (call.reply[0], call.reply[1] - 1)
        node = root
        for token, count in (*call.prompt, computed):
            lengths = node.children.setdefault(token, {})
            node = lengths.get(count) or lengths.setdefault(count, _Node(index))
    return matches
