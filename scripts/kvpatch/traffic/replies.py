"""The reply that a record logs, in any API's form."""

import contextlib
import json
from typing import Any

from kvpatch.traffic.bodies import first
from kvpatch.traffic.records import Count, Fields, Reply, TokenIds, checked

ENVELOPE_KEYS = "body", "request", "request_body"
_ID_KEYS = "output_token_ids", "output_ids"
RESPONSE_KEYS = "response", "response_body", "completion", "output", *_ID_KEYS
LENGTH_KEYS = "output_length", "output_len", "output_tokens", "completion_tokens"
_KEYS_OF_A_RESPONSE = {"choices", "usage", "content", "output"}
_CACHED_KEYS = "cached_tokens", "cache_read_input_tokens"


def unwrapped(value: Any) -> Any:
    """Gateways nest a body in an envelope, and some store it as a JSON string."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict) and (inner := first(value, ENVELOPE_KEYS)):
        return unwrapped(inner)
    return value


def of_record(fields: Fields) -> Reply | None:
    """Return None if the request was answered with an error."""
    response = first(fields, RESPONSE_KEYS)
    body = unwrapped(response)
    if isinstance(body, dict) and body.get("error"):
        return None
    if isinstance(body, dict) and not _KEYS_OF_A_RESPONSE.isdisjoint(body):
        reply = _of_response(body)
    elif _are_ids(response) or (response and response is first(fields, _ID_KEYS)):
        reply = Reply(checked(response, TokenIds, "the reply's token ids"))
    elif isinstance(response, list) and response is fields.get("output"):
        reply = _of_response(fields)
    elif isinstance(response, str) and not response.startswith(("data: ", "event: ")):
        reply = Reply(response)
    else:
        reply = Reply()
    if reply.length is None:
        reply.length = _count(fields, LENGTH_KEYS)
    if reply.cached is None:
        reply.cached = _count(fields, _CACHED_KEYS)
    return reply


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def _of_response(body: Fields) -> Reply:
    if isinstance(body.get("output"), list):
        # vLLM would take an item that was cut off as one to continue.
        items = checked(body["output"], list[Fields], "output")
        output = [item | {"status": "completed"} for item in items]
        is_cut = body.get("status") == "incomplete"
        name = str(body["id"]) if body.get("id") else None
        reply = Reply({"output": output}, "responses", is_cut, name)
    elif body.get("type") == "message" or "stop_reason" in body:
        message = {"role": "assistant", "content": body.get("content") or ""}
        reply = Reply(message, "messages", body.get("stop_reason") == "max_tokens")
    elif "content" in body:
        reply = Reply({"role": "assistant"} | body)
    else:
        reply = _of_choice(body)
    if usage := body.get("usage"):
        _add_counts(reply, checked(usage, Fields, "usage"))
    return reply


def _of_choice(body: Fields) -> Reply:
    choice = checked(body.get("choices") or [{}], list[Fields], "choices")[0]
    if ids := choice.get("token_ids"):
        content = checked(ids, TokenIds, "token_ids")
    elif message := choice.get("message"):
        given = checked(message, Fields, "message").items()
        content = {"role": "assistant", "content": ""}
        content |= {key: value for key, value in given if value is not None}
    else:
        content = checked(
            choice.get("text") or body.get("output_text"), str | None, "text"
        )
    return Reply(content, cut_off=choice.get("finish_reason") == "length")


def _add_counts(reply: Reply, usage: Fields) -> None:
    details = first(usage, ("prompt_tokens_details", "input_tokens_details"))
    reply.cached = _count(usage | checked(details or {}, Fields, "usage"), _CACHED_KEYS)
    reply.length = _count(usage, LENGTH_KEYS)
    reply.prompt_length = _count(usage, ("prompt_tokens", "input_tokens"))
    counts_only_new = reply.api == "messages" and "prompt_tokens" not in usage
    if counts_only_new and reply.prompt_length is not None:
        for key in ("cache_read_input_tokens", "cache_creation_input_tokens"):
            reply.prompt_length += _count(usage, (key,)) or 0


def _count(fields: Fields, keys: tuple[str, ...]) -> int | None:
    value = first(fields, keys)
    return None if value is None else checked(value, Count, "a count of tokens")
