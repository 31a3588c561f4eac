"""Requests as runs of equal tokens, and the most that each could reuse."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

Run = tuple[int, int]
"""A token and how often it repeats. A text is told from others by its token."""


def merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    """Drop empty runs, and join neighbours that have the same token."""
    groups = itertools.groupby((run for run in runs if run[1]), lambda run: run[0])
    return tuple((token, sum(count for _, count in same)) for token, same in groups)


@dataclass(frozen=True)
class Call:
    """One request. In a prompt, runs next to each other have different tokens."""

    prompt: tuple[Run, ...]
    reply: Run
    """The reply's last run."""
    session: int = 0
    """The conversation that the request belongs to."""
    reply_start: tuple[Run, ...] = ()
    """The reply's other runs. It has some only if it begins like an earlier text."""
    message_ends: tuple[int, ...] = ()
    """Where the prompt has the model's end-of-turn token, if that is known."""

    @cached_property
    def length(self) -> int:
        return sum(count for _, count in self.prompt)

    @property
    def reply_runs(self) -> tuple[Run, ...]:
        return *self.reply_start, self.reply

    @property
    def reply_length(self) -> int:
        return sum(count for _, count in self.reply_runs)

    @property
    def computed(self) -> tuple[Run, ...]:
        """What has KV at the end: a reply's last token is never fed to the model."""
        token, count = self.reply
        return merged((*self.prompt, *self.reply_start, (token, count - 1)))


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
    def prompt_tokens(self) -> int:
        return sum(call.length for call in self.calls)

    @property
    def least_prefill(self) -> int:
        """The tokens that even an endless, exact cache would prefill."""
        return self.prompt_tokens - sum(self.limits)

    @cached_property
    def longest(self) -> int:
        return max(call.length + call.reply_length for call in self.calls)


class Node:
    """A place in the tree of all texts."""

    __slots__ = ("call", "children")

    def __init__(self, call: int) -> None:
        self.call = call
        """The first call that came here."""
        self.children: dict[int, dict[int, Node]] = {}
        """By the next run's token, then by its length."""

    def add(self, runs: Iterable[Run], call: int) -> None:
        node = self
        for token, count in runs:
            lengths = node.children.setdefault(token, {})
            node = lengths.get(count) or lengths.setdefault(count, Node(call))


def longest_matches(calls: Iterable[Call]) -> list[Match]:
    """Match each prompt against all earlier prompts and their replies."""
    root = Node(0)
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
        root.add(call.computed, index)
    return matches
