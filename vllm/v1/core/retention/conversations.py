# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The rules that relate a request to earlier ones. No request names its conversation,
so all is read from the recorded points that it passes, which are given last first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.retention import planning
from vllm.v1.core.retention.geometry import Geometry
from vllm.v1.core.retention.history import History, Record, Turn
from vllm.v1.core.retention.planning import Habits
from vllm.v1.core.retention.points import Kind, Rank

CHECKED_TOKENS = 32


def checksum(tokens: Sequence[int], length: int) -> int:
    """Of the last tokens that the next turn of a prompt of `length` must have."""
    end = max(length - planning.PROMPT_SLACK, 0)
    return hash(tuple(tokens[max(end - CHECKED_TOKENS, 0) : end]))


def continued_turn(
    tokens: Sequence[int], passed: Sequence[Record], geometry: Geometry
) -> Turn | None:
    """A next turn has all of a prompt but its slack. A second one is a fork."""
    turn = passed[0].turn if passed else None
    if turn is None or turn.is_continued:
        return None
    if passed[0].position < planning.slack(turn.length, geometry):
        return None
    # Hashes end on units, and two questions on one document may share the last.
    return turn if checksum(tokens, turn.length) == turn.checksum else None


def sends_replies_back(last_turn: Turn, last: Record, history: History) -> bool:
    """A reply that left no point shows nothing, so the turn before then counts."""
    if any(own.position > last_turn.length for own in history.owned_by(last_turn)):
        return last.position > last_turn.length
    return last_turn.replies_return


def may_replace(new: Record, old: Record | None) -> bool:
    """An added point that falls on another turn's point on a page leaves it alone."""
    if old is None or not old.keys or old.turn is new.turn:
        return True
    return new.rank <= Rank.EARLIER or old.rank > Rank.EARLIER


def left_behind(last_turn: Turn, turn: Turn, history: History) -> list[Record]:
    """The last turn's points that this one has not taken over, in their new ranks."""
    return [
        replace(
            record,
            rank=planning.rank_left_behind(record.rank),
            # What it borrowed is no longer kept for good.
            keys=tuple(dict.fromkeys((*record.keys, *record.borrowed))),
            borrowed=(),
        )
        for record in history.owned_by(last_turn)
        if record.keys and record.block_hash not in turn.hashes
    ]


def superseded_states(last_turn: Turn, history: History) -> Iterator[Record]:
    """Sparse retention keeps only one of a conversation's earlier Mamba states, so
    those before it count as added."""
    for record in map(history.get, last_turn.left_behind):
        if record is None or record.block_hash == last_turn.opening:
            continue
        if record.rank is Rank.EARLIER:
            yield replace(record, rank=Rank.UNLIKELY)


def opening(first_turn: Sequence[Record], geometry: Geometry) -> BlockHash | None:
    """The Mamba state after a long first prompt is never superseded. It saves most,
    and replays and turns that drop their thinking return to it."""
    for record in first_turn:
        size = geometry.count_blocks(record.keys)
        outweighs_state = geometry.count_page_blocks(record.position) > size
        is_long = outweighs_state and record.position >= planning.SHORT_PROMPT
        if geometry.has_states and record.kind is Kind.PAGE and is_long:
            return record.block_hash
    return None


class HabitLog:
    """Learns the `Habits` of a server's clients."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._last_used: dict[Kind, int] = {}
        self._replaced_tokens = 0
        # A new conversation is expected to do as the latest did.
        self.replies_return = True

    def habits(self, passed: Sequence[Record], since: int) -> Habits:
        """What requests have shown from a time on, this one included."""
        used = {kind for kind, time in self._last_used.items() if time >= since}
        if passed and self._shows_need(passed[0]):
            used.add(passed[0].kind)
        return Habits(used, self._replaced_tokens)

    def note(self, last: Record, time: int) -> None:
        """A request could have resumed at `last`, and at no later point."""
        if self._shows_need(last):
            self._last_used[last.kind] = time
        if last.kind is Kind.SLACK and last.turn:
            # That prompt's end lay among the tokens that this request replaces.
            length = last.turn.length
            past_end = length - planning.prompt_end(length, self._geometry)
            self._replaced_tokens = max(self._replaced_tokens // 2, 2 * past_end + 1)

    def _shows_need(self, last: Record) -> bool:
        """A prompt's end that also serves as its page shows no need for pages."""
        if last.kind is not Kind.PAGE or last.turn is None:
            return True
        return last.position < planning.prompt_end(last.turn.length, self._geometry)
