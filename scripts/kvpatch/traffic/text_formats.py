"""The formats that hold text or token ids: an API's bodies, ShareGPT and id lists.

A body is only found and unwrapped here. What it means is for vLLM to say.
"""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

import msgspec

from kvpatch.traffic import bodies, litellm
from kvpatch.traffic.records import (
    Count,
    Message,
    Record,
    Reply,
    TokenIds,
    _Api,
    _Request,
)

PROMPT_KEYS = (
    "messages",
    "prompt",
    "prompt_token_ids",
    "input_ids",
    "token_ids",
    "input",
)
ENVELOPE_KEYS = ("body", "request", "request_body")
TRANSCRIPT_KEYS = ("conversations", "conversation")
_RESPONSE_KEYS = (
    "response",
    "response_body",
    "completion",
    "output",
    "output_token_ids",
    "output_ids",
)
_KEYS_OF_A_RESPONSE = {"choices", "usage", "content", "output"}
_LENGTH_KEYS = ("output_length", "output_len", "output_tokens", "completion_tokens")
_TIME_KEYS = (
    "timestamp",
    "time",
    "ts",
    "created",
    "created_at",
    "start_time",
    "startTime",
)
_URL_KEYS = ("url", "path", "endpoint")
_LOGS_KEYS = {*_RESPONSE_KEYS, *_LENGTH_KEYS, *_TIME_KEYS, *_URL_KEYS, *ENVELOPE_KEYS}
_LOGS_KEYS |= {"id", "custom_id", "method"}
"""What a log says about a request, and is no part of it."""
_APIS: tuple[_Api, ...] = ("chat/completions", "completions", "responses", "messages")
_ROLES = {"human": "user", "observation": "tool", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")
_UNREAD = "\0"
"""Starts a remark that is the name of a field which nothing reads."""

CONVERSATIONS_BETWEEN_TURNS = 64
"""A transcript has no clock. This many others start between two of its turns."""

Fields = dict[str, Any]


def _first(fields: Fields, keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _unwrapped(value: Any) -> Any:
    """Gateways nest a body in an envelope, and some store it as a JSON string."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict) and (inner := _first(value, ENVELOPE_KEYS)):
        return _unwrapped(inner)
    return value


def _is_request(fields: Fields) -> bool:
    return any(key in fields for key in (*ENVELOPE_KEYS, *PROMPT_KEYS))


def _scope(body: Fields) -> tuple[str, str]:
    body = _sent(body)
    return str(body.get("model")), str(body.get("cache_salt"))


def is_batch_result(fields: Fields) -> bool:
    return "custom_id" in fields and not _is_request(fields)


def batch_result(fields: Fields) -> Reply:
    return _reply(fields)


def request(fields: Fields, line: int, result: Reply | None) -> Iterator[Record | str]:
    """Yield a logged request, and remarks on it. A batch's `result` is its reply."""
    remarks: list[str] = []
    if litellm.is_record(fields):
        logged = litellm.as_logged(fields, remarks)
        yield from remarks
        yield from request(logged, line, None) if logged else ()
        return
    body = _unwrapped(fields)
    if not isinstance(body, dict):
        raise ValueError("the request's body is not a JSON object")
    # A flat record's `path` or `endpoint` may be anything.
    url = str(_first(fields, _URL_KEYS) or "").partition("?")[0].rstrip("/")
    api = next((api for api in _APIS if url.endswith(api)), None)
    if not api and ("url" in fields or "/v1/" in url) and not url.endswith("generate"):
        yield "Requests that generate no text, left out"
        return
    response = _unwrapped(_first(fields, _RESPONSE_KEYS))
    if isinstance(response, dict) and response.get("error"):
        yield "Requests that were answered with an error, left out"
        return
    if body.get("prompt_embeds"):
        yield "Requests with prompt_embeds, left out"
        return
    reply = result or _reply(fields)
    if body is not fields:
        yield from (_UNREAD + key for key in fields.keys() - _LOGS_KEYS)
    if body.get("n") not in (None, 1):
        reply = replace(reply, length=None)
        yield "Requests with n above 1, replayed once"
    if body.get("conversation") and "input" in body:
        yield "Requests in a stored conversation, replayed without history"
    prompts = _prompts(_sent(body), api, reply)
    for prompt in prompts:
        own = reply if len(prompts) == 1 else Reply()
        yield Record(line, prompt, own, _time(fields), _scope(body))


def _sent(fields: Fields) -> Fields:
    """Return the body that a client sent. Its SDK merges `extra_body` into that."""
    body = fields | msgspec.convert(fields.get("extra_body") or {}, Fields)
    left_out = {*_LOGS_KEYS, *TRANSCRIPT_KEYS, "extra_body"}
    return {k: v for k, v in body.items() if k not in left_out and v is not None}


def _prompts(
    body: Fields, api: _Api | None, reply: Reply
) -> list[_Request | list[int]]:
    key = next((key for key in PROMPT_KEYS if body.get(key)), None)
    if key is None:
        raise ValueError(f"the request has none of {', '.join(PROMPT_KEYS)}")
    value = body[key]
    if key == "input":
        return [_Request("responses", body)]
    if key == "messages":
        if api not in ("chat/completions", "messages"):
            api = bodies.api_of_messages(body, reply.api)
        return [_Request(api, body | {key: _messages(value)})]
    several = isinstance(value, list) and isinstance(value[0], str | list)
    prompts = [
        prompt if isinstance(prompt, str) else _token_ids(prompt, key)
        for prompt in (value if several else [value])
    ]
    if not all(prompts):
        raise ValueError(f"`{key}` holds an empty prompt")
    rest = {name: body[name] for name in body if name != key}
    return [
        _Request("completions", rest | {"prompt": prompt})
        if isinstance(prompt, str) or "truncate_prompt_tokens" in body
        else prompt
        for prompt in prompts
    ]


def _token_ids(value: Any, key: str) -> list[int]:
    try:
        return msgspec.convert(value, TokenIds, strict=False)
    except msgspec.ValidationError as problem:
        raise ValueError(f"`{key}` is neither text nor token ids: {problem}") from None


def _messages(entries: Any) -> list[Message]:
    return [_message(entry) for entry in msgspec.convert(entries, list[Fields])]


def _message(entry: Fields) -> Message:
    """Give a data set's turn the form of the API. An API's stays as it is."""
    role = _first(entry, ("role", "from"))
    if not isinstance(role, str):
        raise ValueError("a message has neither `role` nor `from`")
    message = {k: v for k, v in entry.items() if k not in ("from", "value")}
    if "value" in entry:
        message["content"] = entry["value"] or ""
    return message | {"role": _ROLES.get(role.lower(), role.lower())}


def _reply(fields: Fields) -> Reply:
    response = _first(fields, _RESPONSE_KEYS)
    body = _unwrapped(response)
    if isinstance(response, list) and all(isinstance(x, int) for x in response):
        reply = Reply(_token_ids(response, "output") or None)
    elif isinstance(response, list) and response is fields.get("output"):
        reply = _of_response(fields)
    elif isinstance(body, dict) and body.keys() & _KEYS_OF_A_RESPONSE:
        reply = _of_response(body)
    elif isinstance(response, str) and not response.startswith(("data: ", "event: ")):
        reply = Reply(response or None)
    else:
        reply = Reply()
    if reply.length is None:
        reply = replace(reply, length=_count(_first(fields, _LENGTH_KEYS)))
    return reply


def _of_response(body: Fields) -> Reply:
    usage = msgspec.convert(body.get("usage") or {}, Fields)
    prompt = _count(_first(usage, ("prompt_tokens", "input_tokens")))
    length = _count(_first(usage, _LENGTH_KEYS))
    reply = Reply(length=length, prompt_length=prompt)
    if isinstance(output := body.get("output"), list):
        content: Any = {"output": msgspec.convert(output, list[Fields])}
        cut_off, name = body.get("status") == "incomplete", body.get("id")
        # vLLM would take an item that was cut off as one to continue.
        content["output"] = [x | {"status": "completed"} for x in content["output"]]
        return Reply(content, length, cut_off, "responses", prompt, name and str(name))
    if body.get("type") == "message" or "stop_reason" in body:
        if prompt is not None and "prompt_tokens" not in usage:
            cached = "cache_read_input_tokens", "cache_creation_input_tokens"
            prompt += sum(_count(usage.get(key)) or 0 for key in cached)
        content = {"role": "assistant", "content": body.get("content") or ""}
        cut_off = body.get("stop_reason") == "max_tokens"
        return Reply(content, length, cut_off, "messages", prompt)
    if "content" in body:
        return replace(reply, content=_message({"role": "assistant"} | body))
    choice = msgspec.convert(body.get("choices") or [{}], list[Fields])[0]
    if ids := choice.get("token_ids"):
        content = _token_ids(ids, "token_ids")
    elif message := msgspec.convert(choice.get("message") or {}, Fields):
        content = {key: value for key, value in message.items() if value is not None}
        content = {"role": "assistant", "content": ""} | content
    else:
        content = str(choice.get("text") or body.get("output_text") or "") or None
    cut_off = choice.get("finish_reason") == "length"
    return replace(reply, content=content, cut_off=cut_off)


def _count(value: Any) -> int | None:
    try:
        return msgspec.convert(value, Count | None, strict=False)
    except msgspec.ValidationError as problem:
        raise ValueError(f"a count of tokens is `{value}`: {problem}") from None


def _time(fields: Fields) -> float | None:
    """Only the order counts, so any unit will do."""
    value = _first(fields, _TIME_KEYS)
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


def is_transcript(fields: Fields) -> bool:
    """Whether this is a whole conversation: ShareGPT, or messages that end answered."""
    if litellm.is_record(fields):
        return False
    # In a request, `conversation` may be an id.
    turns = [fields[key] for key in TRANSCRIPT_KEYS if key in fields]
    if turns and (isinstance(turns[0], list) or not _is_request(fields)):
        return True
    messages = fields.get("messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    return (
        isinstance(last, dict)
        and last.get("role") == "assistant"
        and not fields.get("continue_final_message")
        and _first(fields, _RESPONSE_KEYS) is None
    )


def transcript(
    fields: Fields, line: int, number: int, answered: set[int]
) -> Iterator[Record | str]:
    """Yield a request for each answer.

    A log may hold a conversation once for each turn, with the reply appended. So
    `answered` keeps the transcripts seen, whose turns are not sent again.
    """
    is_log = "messages" in fields
    messages = _messages(_first(fields, ("messages", *TRANSCRIPT_KEYS)) or [])
    body = _sent(fields) if is_log else _of_data_set(fields, messages)
    api = bodies.api_of_messages(body | {"messages": messages}, "chat/completions")
    if not is_log:
        known = {*_LOGS_KEYS, *TRANSCRIPT_KEYS, "system", "tools"}
        yield from (_UNREAD + key for key in fields.keys() - known)
    ends: list[int] = []
    scope = _scope(fields) if is_log else None
    key, is_asked = hash(scope), False
    for end, message in enumerate(messages):
        key = hash((key, message["role"], bodies.gist(message)))
        if key in answered and end < len(messages) - 1:
            ends.clear()
        elif message["role"] == "assistant" and is_asked:
            ends.append(end)
        is_asked = message["role"] not in ("assistant", "system")
    if is_log:
        answered.add(key)
    if messages and messages[-1]["role"] == "user":
        ends.append(len(messages))
    if not ends:
        yield "Conversations with no question, left out"
    elif is_log:
        yield "Records that end with an answer, read as whole conversations"
    for turn, end in enumerate(ends):
        time = _time(fields) if is_log else None
        if time is None:
            time = number + turn * CONVERSATIONS_BETWEEN_TURNS
        reply = Reply(messages[end] if end < len(messages) else None, api=api)
        prompt = _Request(api, body | {"messages": messages[:end]})
        yield Record(line, prompt, reply, time, scope, None if is_log else number)


def _of_data_set(fields: Fields, messages: list[Message]) -> Fields:
    """Put a data set's system prompt first in `messages`, and return its tools."""
    if system := fields.get("system"):
        messages.insert(0, {"role": "system", "content": system})
    tools = fields.get("tools") or []
    tools = json.loads(tools) if isinstance(tools, str) else tools
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in msgspec.convert(tools, list[Fields])
    ]
    return {"tools": tools} if tools else {}
