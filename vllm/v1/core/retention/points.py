# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The positions at which a later request may resume, and how firmly each is kept.

   FIRST_MESSAGE   JUNCTION        PAGE  SLACK     REPLY_PAGE
|-------:-|---------|---:-----|-----|------:--:--'--|---:--'     | ends a page
                        BRANCH       PROMPT_END  ^      REPLY_END
                                                 the prompt's last token

A page is the smallest run of tokens that is whole blocks in every group. Points on
pages are those of sparse retention. The others are *added*, on multiples of the unit.
"""

from enum import Enum, IntEnum, auto
from typing import NamedTuple


class Kind(Enum):
    """Why a point is there. Of two at one position, the first in this list counts."""

    JUNCTION = auto()
    PAGE = auto()
    REPLY_PAGE = auto()
    BRANCH = auto()
    FIRST_MESSAGE = auto()
    REPLY_END = auto()
    PROMPT_END = auto()
    SLACK = auto()


STOCK_KINDS = Kind.JUNCTION, Kind.PAGE, Kind.REPLY_PAGE, Kind.PROMPT_END
"""The managers and the connectors cache these with no policy."""
SHARED_KINDS = Kind.JUNCTION, Kind.BRANCH, Kind.FIRST_MESSAGE
"""These belong to no one conversation, so no next turn leaves them behind."""


class Rank(IntEnum):
    """Each rank but the first has a limit on its blocks."""

    KEPT = 0
    """Full attention, and the points on pages that are in use."""
    FALLBACK = 1
    """A conversation's point on a page, when an added one should take its next hit."""
    EARLIER = 2
    """A point on a page that its conversation has left behind."""
    SHARED = 3
    """An added point at the end of a prefix that conversations share."""
    LATEST = 4
    """An added point at which a conversation's next turn should resume."""
    UNLIKELY = 5
    """Any other added point: an earlier turn's, or one that next turns pass over."""


ADDED_RANKS = Rank.SHARED, Rank.LATEST, Rank.UNLIKELY


class Point(NamedTuple):
    position: int
    kind: Kind
    is_wanted: bool = True
    """If not, nothing is done to cache it. It is remembered all the same, to learn
    whether a later request would have resumed there."""
