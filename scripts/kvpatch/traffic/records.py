"""A recorded request, whatever the format that it came in."""

from collections.abc import Hashable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

MAX_TOKENS = 1 << 24
"""Of a prompt or a reply."""
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
TokenIds = Annotated[
    list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]],
    msgspec.Meta(max_length=MAX_TOKENS),
]
UNNAMED = -1
"""The session of a request whose file doesn't group it with others."""
Fields = dict[str, Any]
Api = Literal["chat/completions", "completions", "responses", "messages"]
"""The path of an endpoint, after /v1/."""


def checked(value: Any, kind: Any, name: str) -> Any:
    """Return a value as that type. Numbers may be spelt as strings."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as problem:
        raise ValueError(f"{name}: {problem}") from None


class Blocks(msgspec.Struct):
    """A prompt of which only the length and an id for each block were recorded."""

    ids: list[int | str]
    block_size: int
    length: int


class Request(msgspec.Struct):
    """A body as a client sends it, for vLLM to render."""

    api: Api
    body: Fields


class Reply(msgspec.Struct):
    content: Fields | str | list[int] | None = None
    api: Api = "chat/completions"
    """Whose form a message has. That of Responses is `{"output": [...]}`."""
    cut_off: bool = False
    """It reached its limit, so it has no end-of-turn token."""
    name: str | None = None
    """What a later request's `previous_response_id` calls it."""
    # In tokens, where the log counts them.
    length: int | None = None
    prompt_length: int | None = None
    cached: float | None = None


class Scope(NamedTuple):
    """Prompts share nothing across scopes."""

    adapter: str | None = None
    salt: Hashable = None


class Record(msgspec.Struct):
    prompt: Blocks | Request | list[int]
    reply: Reply
    time: float | None = None
    scope: Scope = Scope()
    session: int = UNNAMED
    """Its conversation's number."""
    entry: int = 0
    """The number of the file's record that holds it."""
    line: int = 0
