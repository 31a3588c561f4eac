"""A recorded request, whatever the format that it came in."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

MAX_TOKENS = 1 << 24
"""Of a prompt or a reply."""
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]]
Message = dict[str, Any]
_Api = Literal["chat/completions", "completions", "responses", "messages"]
"""The path of an endpoint, after /v1/."""


@dataclass(frozen=True)
class Blocks:
    """A prompt of which only the length and an id for each block were recorded."""

    ids: list[int | str]
    block_size: int
    length: int


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)
    """For the chat template: the tools, and the request's own switches."""


@dataclass(frozen=True)
class _Request:
    """A body as a client sends it, for vLLM to render."""

    api: _Api
    body: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    content: Message | str | list[int] | None = None
    length: int | None = None
    """In tokens, where the log counts them."""
    cut_off: bool = False
    """It reached its limit, so it has no end-of-turn token."""
    api: _Api = "chat/completions"
    """Whose form a message has. That of Responses is `{"output": [...]}`."""
    prompt_length: int | None = None
    """In tokens, where the log counts them."""
    name: str | None = None
    """What a later request's `previous_response_id` calls it."""


@dataclass(frozen=True)
class Record:
    line: int
    prompt: Blocks | _Request | Chat | str | list[int]
    reply: Reply
    time: float | None = None
    scope: Hashable = None
    """Prompts share nothing across scopes: a session's ids, a salt, an adapter."""
    session: int | None = None
    """Set where the file groups its requests into conversations."""
