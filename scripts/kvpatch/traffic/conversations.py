"""Groups requests into conversations where a trace doesn't, and samples those."""

import itertools
import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence

from kvpatch.traffic import bodies
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.files import Ledger
from kvpatch.traffic.records import UNNAMED, Blocks, Record, Request

# Prompts that part ways this often at one place are strangers with a common opening,
# such as a system prompt. Fewer are one conversation's retries and edits.
_LEAST_FORKS = 4
_PIECE = 256
"""The characters or token ids that are compared at a time."""
_FINE_PIECE = 16
"""The same just past an opening, where a first question may be short."""
_NEW_FINE_PIECES = 4
"""More for each request would only take memory."""


def _pieces(record: Record) -> Iterator[tuple[object, int]]:
    """Yield each piece of a prompt, and how far it falls short of a whole one."""
    prompt = record.prompt
    if isinstance(prompt, Request) and prompt.api == "completions":
        prompt = prompt.body["prompt"]
    if isinstance(prompt, Blocks):
        for count, name in enumerate(prompt.ids, 1):
            yield name, max(count * prompt.block_size - prompt.length, 0)
    elif isinstance(prompt, Request):
        for turn in bodies.turns(prompt):
            yield bodies.gist(turn), 0
    else:
        yield from _cut(tuple(prompt), _PIECE)


def _cut(text: tuple[object, ...], size: int) -> Iterator[tuple[object, int]]:
    for start in range(0, len(text), size):
        yield text[start : start + size], max(start + size - len(text), 0)


def prefixes(record: Record) -> list[int]:
    """Return a key of the prompt before its first piece, and up to each one's end."""
    keys = [hash(record.scope)]
    for piece, _ in _pieces(record):
        keys.append(hash((keys[-1], piece)))
    return keys


class Conversations:
    """A conversation is the requests that agree just past their common opening."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._last_shortfall: dict[int, int] = {}
        self._forks: Counter[int] = Counter()
        self._ends: list[int | tuple[int]] = []
        self._by_response: dict[str | None, int] = {}

    def add(self, record: Record) -> None:
        if record.session != UNNAMED:
            self._ends.append((record.session,))
            return
        key = self._by_response.get(bodies.previous_response(record.prompt) or "")
        if key is None:
            key = self._add_pieces(record)
        self._by_response[record.reply.name] = key
        self._ends.append(key)

    def _add_pieces(self, record: Record) -> int:
        key = hash(record.scope)
        for piece, shortfall in _pieces(record):
            parent, key = key, hash((key, piece))
            if key in self._parents:
                continue
            if isinstance(piece, tuple) and self.is_opening(parent):
                self._parents[key] = self._add_finely(parent, piece)
            else:
                self._link(parent, key, shortfall)
        return key

    def _add_finely(self, key: int, piece: tuple[object, ...]) -> int:
        """The opening may end anywhere in this piece, and a first turn soon after."""
        new = 0
        for part, shortfall in _cut(piece, _FINE_PIECE):
            parent, key = key, hash((key, _FINE_PIECE, part))
            if key not in self._parents:
                self._link(parent, key, shortfall)
                new += 1
            if new == _NEW_FINE_PIECES:
                break
        return key

    def _link(self, parent: int, key: int, shortfall: int) -> None:
        self._parents[key] = parent
        # A piece that is longer than the last one here may be that one, grown.
        if shortfall >= self._last_shortfall.get(parent, shortfall + 1):
            self._forks[parent] += 1
        self._last_shortfall[parent] = shortfall

    def is_opening(self, key: int) -> bool:
        return self._forks.get(key, 0) >= _LEAST_FORKS

    def numbers(self) -> list[int]:
        """Return the conversation of each request added, numbered as they start."""
        firsts: dict[int, int] = {}
        numbers: dict[object, int] = {}
        keys = (
            e if isinstance(e, tuple) else self._first(e, firsts) for e in self._ends
        )
        return [numbers.setdefault(key, len(numbers)) for key in keys]

    def _first(self, key: int, firsts: dict[int, int]) -> int:
        """Return the first piece after the last common opening that leads to `key`."""
        path = [key]
        while key not in firsts:
            parent = self._parents.get(key)
            if parent is None or parent not in self._parents or self.is_opening(parent):
                break
            key = parent
            path.append(key)
        first = firsts.get(key, key)
        firsts.update(dict.fromkeys(path, first))
        return first


def count(workload: Workload, endings: Sequence[Sequence[int]]) -> int:
    """Count the requests that neither repeat nor extend a conversation's first.

    Unlike `Conversations`, this tells even two strangers on one system prompt apart.
    `endings` are each prompt's last token ids. What two prompts both end with is the
    cue for a reply, which a template may write otherwise once it has been answered.
    """
    firsts: list[int] = []
    for index, match in enumerate(workload.matches):
        first = firsts[match.call] if match.tokens else index
        ends = [list(reversed(endings[i])) for i in (first, index)]
        cue = len(os.path.commonprefix(ends))
        start, length = workload.calls[first].length, workload.calls[index].length
        grows = match.tokens + cue >= start and length >= start + cue
        firsts.append(first if grows or match.tokens >= start else index)
    return len(set(firsts))


def sample(conversations: Sequence[int], budget: int) -> list[int]:
    """Return the indices of so many requests, from whole conversations.

    The choice is the same on every run. The last conversation chosen is cut short,
    so that long ones are as likely to be in the sample as short ones.
    """
    members: dict[int, list[int]] = {}
    for index, number in enumerate(conversations):
        members.setdefault(number, []).append(index)
    shuffled = random.Random(0).sample(list(members.values()), len(members))
    return sorted(itertools.islice(itertools.chain.from_iterable(shuffled), budget))


def recover_replies(records: Sequence[Record], ledger: Ledger) -> None:
    """Give a request whose reply is not logged the one that the next sends back."""
    unanswered: dict[int, Record] = {}
    for record in records:
        request = record.prompt
        if not isinstance(request, Request) or request.api == "completions":
            continue
        ledger.line = record.line
        turns, keys = bodies.turns(request), prefixes(record)[1:]
        for count, key in enumerate(keys[:-1], 1):
            if key in unanswered and bodies.is_the_models(turns[count]):
                earlier = unanswered.pop(key)
                said = list(itertools.takewhile(bodies.is_the_models, turns[count:]))
                is_items = request.api == "responses"
                earlier.reply.content = {"output": said} if is_items else said[0]
                earlier.reply.api = request.api
                remark = "Replies that are logged only in the next request's history"
                ledger.remark(remark, earlier.line)
        if not record.reply.content:
            unanswered[keys[-1]] = record
