"""LiteLLM's standard logging payload, as the request that it sent and the response."""

import re
from typing import Any

import msgspec

from kvpatch.traffic import bodies
from kvpatch.traffic.bodies import Fields
from kvpatch.traffic.records import _Api

# By `call_type`, which has an `a` in front where the call was async.
_APIS: dict[str, _Api] = {
    "completion": "chat/completions",
    "text_completion": "completions",
    "responses": "responses",
    "anthropic_messages": "messages",
}
_REDACTED = "redacted-by-litellm"
_TRUNCATED = re.compile(r"\(litellm_truncated skipped \d|\.\.\.truncated by litellm,")
_INSTEAD = "use vLLM's own request log"
_EXTRA_BODY = (
    "LiteLLM's records, which lack any cache_salt or chat_template_kwargs that was sent"
)


def is_record(fields: Fields) -> bool:
    return "call_type" in fields and "startTime" in fields


def as_logged(fields: Fields, remarks: list[str]) -> Fields | None:
    """Return a record of the plain form, unless the call did not reach a model."""
    kind = str(fields["call_type"])
    api = _APIS.get(kind) or _APIS.get(kind.removeprefix("a"))
    if api is None:
        remarks.append("Requests that generate no text, left out")
        return None
    if fields.get("status") == "failure" or fields.get("cache_hit") is True:
        remarks.append("Calls that failed, or that LiteLLM's cache answered, left out")
        return None
    if "model_parameters" not in fields:
        raise ValueError(
            "this LiteLLM record has no `model_parameters`, and so no tools: export "
            f"the standard logging payload and not the spend logs, or {_INSTEAD}"
        )
    turns: Any = fields.get("messages")
    text = bodies.gist(turns)
    if not turns or text.startswith(_REDACTED) or _TRUNCATED.search(text):
        raise ValueError(
            "LiteLLM has redacted or cut this record's `messages`: have it log them "
            f"whole, or {_INSTEAD}"
        )
    body = msgspec.convert(fields["model_parameters"] or {}, Fields)
    body = body | {"model": fields.get("model")}
    if api == "completions":
        turns = [bodies.gist(x) for x in turns] if isinstance(turns, list) else turns
    elif api == "messages":
        turns = msgspec.convert(turns, list[Fields])
        if turns[0].get("role") == "system":
            body["system"], turns = turns[0].get("content"), turns[1:]
        elif fields.get("custom_llm_provider") != "anthropic":
            raise ValueError(
                "LiteLLM translated this Anthropic request, and logs neither the "
                f"translation nor the system prompt: {_INSTEAD}"
            )
    remarks.append(_EXTRA_BODY)
    return {
        "url": api,
        "timestamp": fields["startTime"],
        "request": body | {bodies.TURNS_KEY[api]: turns},
        "response": fields.get("response"),
    }
