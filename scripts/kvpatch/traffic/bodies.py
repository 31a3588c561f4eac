"""The little that must be known of an API's bodies without asking vLLM."""

import json
import zlib
from typing import Any

from kvpatch.traffic.records import Api, Fields, Request

TURNS_KEY: dict[Api, str] = {
    "chat/completions": "messages",
    "completions": "prompt",
    "responses": "input",
    "messages": "messages",
}
_ANTHROPIC_KEYS = "system", "stop_sequences", "anthropic_version", "output_config"
_ANTHROPIC_PARTS = ("tool_use", "tool_result", "redacted_thinking", "image")
_BILLING_HEADER = "x-anthropic-billing-header"
_TEXT_KEYS = "text", "content", "output"
# A part names its medium in its `type` or, lacking one, in a key.
_MEDIA = ("image", "audio", "video", "file", "document", "embeds")


def first(fields: Fields, keys: tuple[str, ...]) -> Any:
    """Return the value of the first of the keys that has one."""
    for key in keys:
        if key in fields and fields[key] is not None:
            return fields[key]
    return None


def _dicts(value: Any) -> list[Fields]:
    return [x for x in value if isinstance(x, dict)] if isinstance(value, list) else []


def api_of_messages(body: Fields, reply_api: Api) -> Api:
    """Tell Anthropic's form from OpenAI's, where no URL does."""
    messages, tools = _dicts(body.get("messages")), _dicts(body.get("tools"))
    if any("function" in tool for tool in tools) or any(
        m.get("role") in ("tool", "developer") or m.get("tool_calls") for m in messages
    ):
        return "chat/completions"
    parts = [part for m in messages for part in _dicts(m.get("content"))]
    is_anthropic = (
        reply_api == "messages"
        or any(map(body.get, _ANTHROPIC_KEYS))
        or any("input_schema" in tool for tool in tools)
        or any(p.get("type") in _ANTHROPIC_PARTS or "signature" in p for p in parts)
    )
    return "messages" if is_anthropic else "chat/completions"


def turns(request: Request) -> list[Any]:
    """Return the system prompt, and each message or item."""
    body = request.body
    entries = body[TURNS_KEY[request.api]]
    entries = entries if isinstance(entries, list) else [entries]
    system = body.get("instructions") or body.get("system")
    return [system, *entries] if system else entries


def is_the_models(turn: Any) -> bool:
    """Whether the model wrote this message or item."""
    return isinstance(turn, dict) and (
        turn.get("role") == "assistant"
        or turn.get("type") in ("reasoning", "function_call")
    )


def gist(value: Any) -> str:
    """Return a turn's text, which stays the same when a client sends the turn again."""
    if isinstance(value, dict):
        value = first(value, _TEXT_KEYS)
    if isinstance(value, str):
        return "" if value.startswith(_BILLING_HEADER) else value
    return "".join(map(gist, value)) if isinstance(value, list) else ""


def reasoning(message: Fields) -> str:
    """Return what a reply of any API thought before it answered."""
    parts = _dicts(message.get("content") or message.get("output"))
    return gist(
        [message.get("reasoning") or message.get("reasoning_content")]
        + [part.get("thinking") for part in parts]
        + [part for part in parts if part.get("type") == "reasoning"]
    )


def previous_response(prompt: object) -> str | None:
    name = isinstance(prompt, Request) and prompt.body.get("previous_response_id")
    return str(name) if name else None


def without_media(turn: Any, api: Api, found: list[Fields]) -> Any:
    """Put a few tokens of text in place of each image, sound or file.

    So no URL in a log is ever opened. The parts that went are added to `found`.
    """
    if isinstance(turn, list):
        return [without_media(part, api, found) for part in turn]
    if not isinstance(turn, dict):
        return turn
    names = [turn["type"]] if turn.get("type") and "uuid" not in turn else list(turn)
    words = {word for name in names for word in str(name).split("_")}
    if "role" not in turn and "call" not in words and words.intersection(_MEDIA):
        found.append(turn)
        content = {key: turn[key] for key in turn if key != "cache_control"}
        digest = zlib.crc32(json.dumps(content, sort_keys=True).encode())
        kind = "input_text" if api == "responses" else "text"
        return {"type": kind, "text": f"<{digest:08x}>"}
    return turn | {
        key: without_media(turn[key], api, found) for key in _TEXT_KEYS if key in turn
    }
