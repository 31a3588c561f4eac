"""The formats that hold text or token ids: OpenAI's API, ShareGPT and id lists."""

import contextlib
import json
import math
import zlib
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

import msgspec

from kvpatch.traffic.records import Chat, Count, Message, Record, Reply, TokenIds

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
_LENGTH_KEYS = ("output_length", "output_len", "output_tokens", "completion_tokens")
_TIME_KEYS = ("timestamp", "time", "ts", "created", "created_at", "start_time")
_TEMPLATE_KEYS = (
    "tools",
    "documents",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
)
_ROLES = {"human": "user", "observation": "tool", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")
_MEDIA = "Images, sounds and files, each replayed as a few tokens"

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
    return str(body.get("model")), str(body.get("cache_salt"))


def is_batch_result(fields: Fields) -> bool:
    return "custom_id" in fields and not _is_request(fields)


def batch_result(fields: Fields) -> Reply:
    return _reply(fields, [])


def request(fields: Fields, line: int, result: Reply | None) -> Iterator[Record | str]:
    """Yield a logged request, and remarks on it. A batch's `result` is its reply."""
    body = _unwrapped(fields)
    if not isinstance(body, dict):
        raise ValueError("the request's body is not a JSON object")
    url = str(fields.get("url") or "/completions").partition("?")[0]
    if not url.endswith(("completions", "responses", "messages", "generate")):
        yield "Requests that generate no text, left out"
        return
    remarks: list[str] = []
    reply = result or _reply(fields, remarks)
    if body.get("n") not in (None, 1):
        remarks.append("Requests with n above 1, replayed once")
    if body.get("previous_response_id"):
        remarks.append("Requests with previous_response_id, replayed without history")
    if body.get("conversation") and "input" in body:
        remarks.append("Requests in a stored conversation, replayed without history")
    for prompt in _prompts(body, remarks):
        yield Record(line, prompt, reply, _time(fields), _scope(body))
    yield from remarks


def _prompts(body: Fields, remarks: list[str]) -> list[Chat | str | list[int]]:
    key = next((key for key in PROMPT_KEYS if body.get(key)), None)
    if key is None:
        raise ValueError(f"the request has none of {', '.join(PROMPT_KEYS)}")
    value = body[key]
    if key in ("messages", "input"):
        if key == "input" and isinstance(value, str):
            value = [{"role": "user", "content": value}]
        return [Chat(_messages(body, value, remarks), _template_options(body))]
    several = isinstance(value, list) and isinstance(value[0], str | list)
    prompts = [
        prompt if isinstance(prompt, str) else _token_ids(prompt, key)
        for prompt in (value if several else [value])
    ]
    if not all(prompts):
        raise ValueError(f"`{key}` holds an empty prompt")
    return list(prompts)


def _token_ids(value: Any, key: str) -> list[int]:
    try:
        return msgspec.convert(value, TokenIds, strict=False)
    except msgspec.ValidationError as problem:
        raise ValueError(f"`{key}` is neither text nor token ids: {problem}") from None


def _template_options(body: Fields) -> Fields:
    options = {key: body[key] for key in _TEMPLATE_KEYS if body.get(key) is not None}
    return options | msgspec.convert(body.get("chat_template_kwargs") or {}, Fields)


def _messages(body: Fields, entries: Any, remarks: list[str]) -> list[Message]:
    entries = msgspec.convert(entries, list[Fields])
    if system := _first(body, ("instructions", "system")):
        entries = [{"role": "system", "content": system}, *entries]
    return [_message(entry, remarks) for entry in entries]


def _message(entry: Fields, remarks: list[str]) -> Message:
    """Give a message the shape in which vLLM hands it to a chat template."""
    role = _first(entry, ("role", "from"))
    if role is None and "type" in entry:  # A tool's call or result, in Responses.
        role = "tool" if str(entry["type"]).endswith("_output") else "assistant"
        return {"role": role, "content": json.dumps(entry, sort_keys=True)}
    if not isinstance(role, str):
        raise ValueError("a message has neither `role` nor `from`")
    content = _first(entry, ("content", "value")) or ""
    parts = content if isinstance(content, list) else [content]
    message = {
        key: entry[key] for key in ("name", "tool_call_id") if entry.get(key)
    } | {
        "role": _ROLES.get(role.lower(), role.lower()),
        "content": "\n".join(_text(part, remarks) for part in parts),
    }
    if reasoning := _first(entry, ("reasoning", "reasoning_content")):
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls := msgspec.convert(entry.get("tool_calls") or [], list[Fields]):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _text(part: Any, remarks: list[str]) -> str:
    if not isinstance(part, dict):
        return str(part)
    if isinstance(part.get("text"), str):
        return str(part["text"])
    dump = json.dumps(part, sort_keys=True)
    if str(part.get("type")).startswith(("tool_", "thinking")):
        return dump
    remarks.append(_MEDIA)
    return f"<{zlib.crc32(dump.encode()):08x}>"


def _tool_call(call: Fields) -> Fields:
    function = msgspec.convert(call.get("function") or {}, Fields)
    arguments: Any = function.get("arguments") or {}
    with contextlib.suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    return call | {"function": function | {"arguments": arguments}}


def _reply(fields: Fields, remarks: list[str]) -> Reply:
    response = _first(fields, _RESPONSE_KEYS)
    body = _unwrapped(response)
    length = _first(fields, _LENGTH_KEYS)
    content: Any = None
    cut_off = False
    if isinstance(response, list) and all(isinstance(x, int) for x in response):
        content = _token_ids(response, "output")
    elif isinstance(body, dict) and ("choices" in body or "usage" in body):
        usage = msgspec.convert(body.get("usage") or {}, Fields)
        length = _first(usage, _LENGTH_KEYS) or length
        choices = msgspec.convert(body.get("choices") or [{}], list[Fields])
        cut_off = choices[0].get("finish_reason") == "length"
        if ids := choices[0].get("token_ids"):
            content = _token_ids(ids, "token_ids")
        elif message := msgspec.convert(choices[0].get("message") or {}, Fields):
            content = _message({"role": "assistant"} | message, remarks)
        elif text := choices[0].get("text") or body.get("output_text"):
            content = str(text)
    elif isinstance(response, dict) and "content" in response:
        content = _message({"role": "assistant"} | response, remarks)
    elif isinstance(response, str):
        content = response
    try:
        length = msgspec.convert(length, Count | None, strict=False)
    except msgspec.ValidationError as problem:
        raise ValueError(f"the reply's token count is `{length}`: {problem}") from None
    return Reply(content or None, length, cut_off)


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
    remarks: list[str] = []
    is_log = "messages" in fields
    entries = _first(fields, ("messages", *TRANSCRIPT_KEYS)) or []
    messages = _messages(fields, entries, remarks)
    options = _template_options(fields) if is_log else {}
    ends: list[int] = []
    scope = _scope(fields) if is_log else None
    key, is_asked = hash(scope), False
    for end, message in enumerate(messages):
        key = hash((key, message["role"], message["content"]))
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
    for turn, end in enumerate(ends):
        time = _time(fields) if is_log else None
        if time is None:
            time = number + turn * CONVERSATIONS_BETWEEN_TURNS
        reply = Reply(messages[end] if end < len(messages) else None)
        session = None if is_log else number
        yield Record(line, Chat(messages[:end], options), reply, time, scope, session)
    yield from remarks
