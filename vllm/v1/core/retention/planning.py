# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The rules that choose a request's resume points and rank them. All are pure."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from vllm.utils.math_utils import round_down
from vllm.v1.core.retention.geometry import Geometry
from vllm.v1.core.retention.points import SHARED_KINDS, Kind, Point, Rank
from vllm.v1.kv_cache_interface import get_reusable_prefix_length

PROMPT_SLACK = 64
"""A follow-up often replaces a prompt's last few tokens, such as a chat template's
generation prompt. It counts as the next turn if it replaces up to this many."""
SHORT_PROMPT = 512
"""A prompt below this is so cheap to recompute that a window keeps no slack."""
LONGEST_FIRST_MESSAGE = 1 << 16


@dataclass(frozen=True, slots=True)
class Prompt:
    """What is known of a request when it is admitted."""

    length: int
    hit: int = 0
    shared: int = 0
    """How much of it some group has cached, if that is more than the hit."""
    replies_return: bool = True
    """Whether its next turn is expected to include the reply."""
    last_length: int = 0
    """The length of the prompt whose next turn it is, if any."""
    first_message_end: int = 0


@dataclass(frozen=True, slots=True)
class Habits:
    """What recent requests of any conversation have shown."""

    used: Collection[Kind] = ()
    """The kinds of point at which one resumed, or would have."""
    replaced_tokens: int = 0
    """About the most tokens that a next turn replaced at a prompt's end."""


def prompt_end(length: int, geometry: Geometry) -> int:
    """Where a resend can resume."""
    return get_reusable_prefix_length(length, geometry.lookahead, geometry.unit)


def slack(length: int, geometry: Geometry) -> int:
    """Where any next turn can resume."""
    return round_down(length - PROMPT_SLACK, geometry.unit)


def first_message_end(
    tokens: Sequence[int], end_tokens: Iterable[int], start: int
) -> int:
    """Where the first message to end past `start` does, or 0."""
    end = limit = min(len(tokens), LONGEST_FIRST_MESSAGE)
    for token in end_tokens:
        with suppress(ValueError):
            end = tokens.index(token, start, end)
    return end + 1 if end < limit else 0


def plan_prompt(prompt: Prompt, habits: Habits, geometry: Geometry) -> list[Point]:
    rules = end_points, slack_points, shared_points, first_message_points
    points = (point for rule in rules for point in rule(prompt, habits, geometry))
    return [point for point in points if point.position > 0]


def end_points(prompt: Prompt, habits: Habits, geometry: Geometry) -> Iterator[Point]:
    """A resend or an extension resumes at the prompt's end. If the ending has
    changed, it resumes at the last page."""
    # With exports, a state at the page takes a forward pass of its own.
    wants_page = not geometry.exports_states or Kind.PAGE in habits.used
    resend = prompt_end(prompt.length, geometry)
    yield Point(resend, Kind.PROMPT_END)
    yield Point(round_down(resend, geometry.page), Kind.PAGE, wants_page)
    extension = round_down(prompt.length, geometry.unit)
    if extension > resend:
        kind = Kind.PROMPT_END if extension % geometry.page else Kind.PAGE
        yield Point(extension, kind, is_wanted=False)


def slack_points(prompt: Prompt, habits: Habits, geometry: Geometry) -> Iterator[Point]:
    """A next turn that replaces the last tokens resumes a little before the end.

    A window there costs a block or two. A Mamba state costs a forward pass, so it
    is kept only where the prompt's end lies among tokens that are being replaced.
    """
    if geometry.has_states:
        past_end = prompt.length - prompt_end(prompt.length, geometry)
        is_wanted = Kind.SLACK in habits.used and past_end <= habits.replaced_tokens
    else:
        is_wanted = prompt.length >= SHORT_PROMPT
    yield Point(slack(prompt.length, geometry), Kind.SLACK, is_wanted)


def shared_points(
    prompt: Prompt, habits: Habits, geometry: Geometry
) -> Iterator[Point]:
    """Where a request leaves another conversation's prefix, more are likely to."""
    shared = round_down(max(prompt.hit, prompt.shared), geometry.unit)
    shared = min(shared, prompt_end(prompt.length, geometry))
    junction = round_down(shared, geometry.page)
    own_from = round_down(slack(prompt.last_length, geometry), geometry.page)
    if not prompt.last_length or junction < own_from:
        yield Point(junction, Kind.JUNCTION)
        is_wanted = not geometry.has_states or Kind.BRANCH in habits.used
        yield Point(shared, Kind.BRANCH, is_wanted)
    elif junction > prompt.hit:
        # The managers keep this one too, though only its own conversation needs it.
        yield Point(junction, Kind.PAGE, is_wanted=False)


def first_message_points(
    prompt: Prompt, habits: Habits, geometry: Geometry
) -> Iterator[Point]:
    """A first message that nobody has sent yet may be a system prompt."""
    position = round_down(prompt.first_message_end, geometry.unit)
    is_new = position > max(prompt.hit, prompt.shared)
    if is_new and position < slack(prompt.length, geometry):
        yield Point(position, Kind.FIRST_MESSAGE)


def plan_reply(prompt: Prompt, end: int, geometry: Geometry) -> list[Point]:
    """The points of a request that has ended with `end` tokens computed. One that
    was aborted in its prefill has a point where it got to."""
    position = round_down(end, geometry.unit)
    is_in_prompt = prompt_end(prompt.length, geometry) <= position <= prompt.length
    if is_in_prompt or position <= prompt.hit:
        return []
    # A reply's latest state may have been released, and so be gone by now.
    was_cached = geometry.rolls_states and position > prompt.length
    points = [Point(position, Kind.REPLY_END, was_cached)]
    page = round_down(position, geometry.page)
    if geometry.has_states and page > prompt.length:
        points.append(Point(page, Kind.REPLY_PAGE, is_wanted=False))
    return points


def settle(
    points: Iterable[Point], cached: Collection[int], geometry: Geometry
) -> list[Point]:
    """One point for each position, lowest first, given the positions that are cached.

    A hit inside a page skips the prefill that would leave a point at its start. The
    lowest cached position in that page then stands in for it.
    """
    settled: dict[int, Point] = {}
    for point in sorted(points, key=lambda point: point.kind.value):
        is_wanted = point.is_wanted or point.position in cached
        if point.kind in (Kind.JUNCTION, Kind.PAGE):
            page = range(point.position, point.position + geometry.page)
            stand_in = min((p for p in cached if p in page), default=None)
            if stand_in is not None:
                settled.setdefault(stand_in, Point(stand_in, point.kind))
                is_wanted = False
        settled.setdefault(point.position, Point(point.position, point.kind, is_wanted))
    return sorted(settled.values())


def expected_hit(prompt: Prompt, points: Sequence[Point]) -> int:
    """Where the conversation's next turn should resume."""
    ends = [point.position for point in points if point.is_wanted]
    if not prompt.replies_return:
        ends = [position for position in ends if position <= prompt.length]
    return max(ends, default=0)


def rank_point(point: Point, prompt: Prompt, expected: int, geometry: Geometry) -> Rank:
    """The rank of a point of a conversation's latest turn."""
    if point.kind in SHARED_KINDS:
        return Rank.KEPT if point.kind is Kind.JUNCTION else Rank.SHARED
    is_unused_reply = expected <= prompt.length < point.position
    if point.kind not in (Kind.PAGE, Kind.REPLY_PAGE):
        is_below_reply = point.position <= prompt.length < expected
        return Rank.UNLIKELY if is_unused_reply or is_below_reply else Rank.LATEST
    if not prompt.last_length:
        return Rank.KEPT
    if is_unused_reply or point.position + geometry.page <= slack(expected, geometry):
        return Rank.EARLIER
    # A window on a page is mostly the same blocks as one a little past it.
    is_fallback = geometry.has_states and point.position < expected
    return Rank.FALLBACK if is_fallback else Rank.KEPT


def rank_left_behind(rank: Rank) -> Rank:
    """The rank of a point once the next turn has points of its own."""
    return Rank.EARLIER if rank <= Rank.EARLIER else Rank.UNLIKELY
