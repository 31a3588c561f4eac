"""The formats that hold text or token ids: an API's bodies, ShareGPT and id lists.

A body is only found and unwrapped here. What it means is for vLLM to say.
"""

import contextlib
import json
import math
from collections.abc import Collection, Iterator
from datetime import datetime, timezone
from typing import Any

from kvpatch.traffic import bodies, replies
from kvpatch.traffic.bodies import first
from kvpatch.traffic.files import Ledger
from kvpatch.traffic.records import (
    UNNAMED,
    Api,
    Fields,
    Record,
    Reply,
    Request,
    Scope,
    TokenIds,
    checked,
)

_ID_KEYS = "prompt_token_ids", "input_ids", "token_ids"
_PROMPT_KEYS = "messages", "prompt", *_ID_KEYS, "input"
REQUEST_KEYS = {*_PROMPT_KEYS, *replies.ENVELOPE_KEYS}
TRANSCRIPT_KEYS = "conversations", "conversation"
_TIME_KEYS = (
    "timestamp",
    "time",
    "ts",
    "created",
    "created_at",
    "start_time",
    "startTime",
)
_URL_KEYS = "url", "path", "endpoint"
_LOGS_KEYS = {*replies.RESPONSE_KEYS, *replies.LENGTH_KEYS, *replies.ENVELOPE_KEYS}
_LOGS_KEYS |= {*_TIME_KEYS, *_URL_KEYS, "id", "custom_id", "method", "cached_tokens"}
"""What a log says about a request, and is no part of it."""
_NOT_SENT = {*_LOGS_KEYS, *TRANSCRIPT_KEYS, "extra_body"}
_API_ROLES = "system", "user", "assistant", "tool"
_ROLES = {"human": "user", "observation": "tool", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")

CONVERSATIONS_BETWEEN_TURNS = 64
"""A transcript has no clock. This many others start between two of its turns."""


class TextRecords:
    """Gives the same requests for a record whenever it is read again."""

    def __init__(self, served_names: Collection[str]) -> None:
        self._served_names = served_names
        self._answered: dict[int, int] = {}
        """The transcripts seen, each with the first entry that holds it."""

    def read(self, fields: Fields, entry: int, ledger: Ledger) -> Iterator[Record]:
        if _is_transcript(fields):
            return self._transcript(fields, entry, ledger)
        return self._request(fields, ledger)

    def _scope(self, body: Fields) -> Scope:
        model, salt = body.get("model"), body.get("cache_salt")
        is_adapter = model is not None and str(model) not in self._served_names
        return Scope(str(model) if is_adapter else None, str(salt) if salt else None)

    def _request(self, fields: Fields, ledger: Ledger) -> Iterator[Record]:
        body = replies.unwrapped(fields)
        if not isinstance(body, dict):
            raise ValueError("the request's body is not a JSON object")
        # A flat record's `path` or `endpoint` may be anything.
        url = str(first(fields, _URL_KEYS) or "").partition("?")[0].rstrip("/")
        api = next(filter(url.endswith, bodies.TURNS_KEY), None)
        is_other = ("url" in fields or "/v1/" in url) and not url.endswith("generate")
        if is_other and not api:
            return ledger.remark("Requests that generate no text, left out")
        if (reply := replies.of_record(fields)) is None:
            return ledger.remark("Requests that were answered with an error, left out")
        if body.get("prompt_embeds"):
            return ledger.remark("Requests with prompt_embeds, left out")
        if body is not fields:
            ledger.unread |= fields.keys() - _LOGS_KEYS
        if body.get("n") not in (None, 1, "1"):
            reply.length = None
            ledger.remark("Requests with n above 1, replayed once")
        if body.get("conversation") and "input" in body:
            ledger.remark("Requests in a stored conversation, replayed without history")
        body = _sent(body)
        prompts = _prompts(body, api, reply)
        for prompt in prompts:
            own = reply if len(prompts) == 1 else Reply()
            yield Record(prompt, own, _time(fields), self._scope(body))

    def _transcript(
        self, fields: Fields, entry: int, ledger: Ledger
    ) -> Iterator[Record]:
        """Yield a request for each answer."""
        is_log = "messages" in fields
        messages = _messages(first(fields, ("messages", *TRANSCRIPT_KEYS)) or [])
        body = _sent(fields) if is_log else _of_data_set(fields, messages, ledger)
        api = bodies.api_of_messages(body | {"messages": messages}, "chat/completions")
        scope = self._scope(body)
        known = self._sent_before(messages, scope, entry) if is_log else 0
        ends = [end for end in _questions(messages) if end >= known]
        if not ends:
            ledger.remark("Conversations with no question, left out")
        elif is_log:
            ledger.remark(
                "Records that end with an answer, read as whole conversations"
            )
        logged_time = _time(fields) if is_log else None
        for turn, end in enumerate(ends):
            time = entry + turn * CONVERSATIONS_BETWEEN_TURNS
            yield Record(
                Request(api, body | {"messages": messages[:end]}),
                Reply(messages[end] if end < len(messages) else None, api),
                time if logged_time is None else logged_time,
                scope,
                UNNAMED if is_log else entry,
            )

    def _sent_before(self, messages: list[Fields], scope: Scope, entry: int) -> int:
        """A log may hold a conversation once for each turn, with the reply appended.

        Return how many of these messages an earlier record has held.
        """
        key, known = hash(scope), 0
        for count, message in enumerate(messages, 1):
            key = hash((key, message["role"], bodies.gist(message)))
            if count < len(messages) and self._answered.get(key, entry) < entry:
                known = count
        self._answered.setdefault(key, entry)
        return known


def _sent(fields: Fields) -> Fields:
    """Return the body that a client sent. Its SDK merges `extra_body` into that."""
    if extra := fields.get("extra_body"):
        fields = fields | checked(extra, Fields, "extra_body")
    return {k: v for k, v in fields.items() if k not in _NOT_SENT and v is not None}


def _prompts(body: Fields, api: Api | None, reply: Reply) -> list[Request | list[int]]:
    key = next(filter(body.get, _PROMPT_KEYS), None)
    if key is None:
        raise ValueError(f"the request has none of {', '.join(_PROMPT_KEYS)}")
    if key == "input":
        return [Request("responses", body)]
    if key == "messages":
        if api not in ("chat/completions", "messages"):
            api = bodies.api_of_messages(body, reply.api)
        return [Request(api, body | {key: _messages(body[key])})]
    value = body[key]
    are_several = isinstance(value, list) and isinstance(value[0], str | list)
    if key in _ID_KEYS and not (are_several and isinstance(value[0], list)):
        prompts = [checked(value, TokenIds, f"`{key}` is not token ids")]
    else:
        name = f"`{key}` is neither text nor token ids"
        prompts = checked(value if are_several else [value], list[str | TokenIds], name)
    if not all(prompts):
        raise ValueError(f"`{key}` holds an empty prompt")
    rest = {name: body[name] for name in body if name != key}
    return [
        Request("completions", rest | {"prompt": prompt})
        if isinstance(prompt, str) or "truncate_prompt_tokens" in body
        else prompt
        for prompt in prompts
    ]


def _messages(entries: Any) -> list[Fields]:
    return [
        entry
        if entry.get("role") in _API_ROLES and "value" not in entry
        else _turn(entry)
        for entry in checked(entries, list[Fields], "the messages")
    ]


def _turn(entry: Fields) -> Fields:
    """Give a data set's turn the form of the API."""
    role = first(entry, ("role", "from"))
    if not isinstance(role, str):
        raise ValueError("a message has neither `role` nor `from`")
    message = {k: v for k, v in entry.items() if k not in ("from", "value")}
    if "value" in entry:
        message["content"] = entry["value"] or ""
    return message | {"role": _ROLES.get(role.lower(), role.lower())}


def _time(fields: Fields) -> float | None:
    """Only the order counts, so any unit will do."""
    value = first(fields, _TIME_KEYS)
    if value is None:
        return None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    try:
        time = datetime.fromisoformat(str(value).strip().replace("Z", "+00:00"))
    except ValueError:
        raise ValueError(f"the time `{value}` is no number, nor ISO 8601") from None
    return time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp()


def _is_transcript(fields: Fields) -> bool:
    """Whether this is a whole conversation: ShareGPT, or messages that end answered."""
    # In a request, `conversation` may be an id.
    turns = first(fields, TRANSCRIPT_KEYS)
    if isinstance(turns, list) or (turns and REQUEST_KEYS.isdisjoint(fields)):
        return True
    messages = fields.get("messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    return (
        bodies.is_the_models(last)
        and not fields.get("continue_final_message")
        and first(fields, replies.RESPONSE_KEYS) is None
    )


def _questions(messages: list[Fields]) -> Iterator[int]:
    """Yield the length of each start of a conversation that the model must answer."""
    roles = [message["role"] for message in messages]
    for end in range(1, len(roles)):
        if roles[end] == "assistant" and roles[end - 1] not in ("assistant", "system"):
            yield end
    if roles[-1:] == ["user"]:
        yield len(roles)


def _of_data_set(fields: Fields, messages: list[Fields], ledger: Ledger) -> Fields:
    """Put a data set's system prompt first in `messages`, and return its tools."""
    ledger.unread |= fields.keys() - {*_LOGS_KEYS, *TRANSCRIPT_KEYS, "system", "tools"}
    if system := fields.get("system"):
        messages.insert(0, {"role": "system", "content": system})
    tools = fields.get("tools") or []
    tools = json.loads(tools) if isinstance(tools, str) else tools
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in checked(tools, list[Fields], "tools")
    ]
    return {"tools": tools} if tools else {}
