"""LiteLLM's standard logging payload, as the request that it sent and the response."""

import base64
import contextlib
import re
from typing import Any

from kvpatch.traffic import bodies, replies
from kvpatch.traffic.files import Ledger
from kvpatch.traffic.records import Api, Fields, checked

# By `call_type`, which has an `a` in front where the call was async.
_APIS: dict[str, Api] = {
    "completion": "chat/completions",
    "text_completion": "completions",
    "responses": "responses",
    "anthropic_messages": "messages",
}
_REDACTED = "redacted-by-litellm"
_TRUNCATED = re.compile(r"\(litellm_truncated skipped \d|\.\.\.truncated by litellm,")
_INSTEAD = "use vLLM's own request log"


def is_record(fields: Fields) -> bool:
    return "call_type" in fields and "startTime" in fields


def as_logged(fields: Fields, ledger: Ledger) -> Fields | None:
    """Return a record of the plain form, unless the call did not reach a model."""
    kind = str(fields["call_type"])
    api = _APIS.get(kind) or _APIS.get(kind.removeprefix("a"))
    if api is None:
        ledger.remark(f"LiteLLM's calls of type `{kind[:40]}`, left out")
        return None
    if fields.get("status") == "failure" or fields.get("cache_hit") is True:
        ledger.remark("Calls that failed, or that LiteLLM's cache answered, left out")
        return None
    ledger.remark("LiteLLM's records, which lack cache_salt and chat_template_kwargs")
    body, response = _body(fields, api), replies.unwrapped(fields.get("response"))
    if "previous_response_id" in body:
        body["previous_response_id"] = _servers_id(body["previous_response_id"])
    if isinstance(response, dict) and "id" in response:
        response = response | {"id": _servers_id(response["id"])}
    time = fields["startTime"]
    return {"url": api, "timestamp": time, "request": body, "response": response}


def _body(fields: Fields, api: Api) -> Fields:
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
    body = checked(fields["model_parameters"] or {}, Fields, "model_parameters")
    body = body | {"model": fields.get("model")}
    if api == "completions" and isinstance(turns, list):
        # A prompt, of text or token ids, may be logged as a message's content.
        turns = [x.get("content") if isinstance(x, dict) else x for x in turns]
    elif api == "messages":
        turns = checked(turns, list[Fields], "messages")
        if turns[0].get("role") == "system":
            body["system"], turns = turns[0].get("content"), turns[1:]
        elif fields.get("custom_llm_provider") != "anthropic":
            raise ValueError(
                "LiteLLM translated this Anthropic request, and logs neither the "
                f"translation nor the system prompt: {_INSTEAD}"
            )
    return body | {bodies.TURNS_KEY[api]: turns}


def _servers_id(name: Any) -> Any:
    """LiteLLM wraps a response's id for its clients, and logs it now so and now not."""
    with contextlib.suppress(ValueError):
        wrapped = base64.b64decode(str(name).removeprefix("resp_") + "==").decode()
        if wrapped.startswith("litellm:"):
            return wrapped.partition("response_id:")[2] or name
    return name
