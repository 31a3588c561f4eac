"""Requests and their replies into token ids, as the vLLM that is imported has them."""

import functools
import json
import os
import tempfile
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from kvpatch.traffic import bodies, flags, front_end
from kvpatch.traffic.files import BadInput, Ledger
from kvpatch.traffic.front_end import FrontEnd, Refusal, one_line
from kvpatch.traffic.records import Api, Fields, Record, Reply, Request

_END_OF_TEXT = (1 << 31) - 1
"""Stands for a reply's last token where that is unknown. It never has KV."""
_QUESTION = {"role": "user", "content": "?"}
_SWITCHES = {
    "chat/completions": ("chat_template", "reasoning_effort"),
    "responses": ("reasoning",),
    "messages": ("thinking", "output_config"),
}
"""What decides how a reply begins, beside `chat_template_kwargs`."""


@dataclass(frozen=True)
class Source:
    """Where a tokenizer comes from."""

    name: str
    """A model, or a tokenizer alone."""
    flags: tuple[str, ...] = ()
    """`vllm serve`'s."""
    served_names: tuple[str, ...] = ()
    """The names by which clients ask for the model itself, and not an adapter."""


class Tokenizer:
    """Imports vLLM, and leaves threads behind."""

    def __init__(self, source: Source, ledger: Ledger) -> None:
        self._ledger = ledger
        args = flags.parse_flags(source.name, source.flags, strict=False)
        self._name = args.tokenizer = args.tokenizer or source.name
        args.tokenizer_revision = args.tokenizer_revision or args.revision
        load_template = front_end.app_state().load_chat_template
        try:
            load_template(args.chat_template)
        except Exception:  # Each release has a class of its own for this.
            problem = "give --chat-template a UTF-8 file"
            raise BadInput(args.chat_template, problem) from None
        try:
            self._server = FrontEnd(args, self._config(args))
            self._tokenizer = tokenizer = self._server.tokenizer
            # With no tokenizer files, transformers builds one with no vocabulary.
            if len(set(self._encode("a b"))) < 2:
                raise ValueError("it has no vocabulary")
        except Exception as error:
            problem = f"no tokenizer loads ({one_line(error)[:200]})"
            advice = "name one with --tokenizer, and check the server's other flags"
            raise BadInput(self._name, f"{problem}: {advice}") from None
        self.end_tokens = self._server.end_tokens()
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special = {number for number, token in added.items() if token.special}
        self._special.update(tokenizer.all_special_ids)
        self._question = functools.cache(self._render_question)

    def _config(self, args: Namespace) -> Any:
        try:
            return front_end.make_config(args)
        except Exception as error:
            self._ledger.assumptions.append(
                f"vLLM reads no model in {args.model} ({one_line(error)[:100]}), so "
                "chats go through the tokenizer's template, even if the server has "
                "other code for them."
            )
            self._folder = tempfile.TemporaryDirectory(prefix="kvpatch-")
            return front_end.make_config(args, self._folder.name)

    def encode(self, record: Record) -> tuple[Any, Any]:
        """Return the ids of a prompt, and of its reply if the log shows those."""
        request, ids, reply = Request("completions", {}), record.prompt, record.reply
        if isinstance(record.prompt, Request):
            request = self._sendable(record.prompt)
            ids = self._render(request, reply)
        content = reply.content
        if not content or isinstance(content, list):
            return ids, content
        if isinstance(content, str):
            content = {"role": "assistant", "content": content}
        answer = self._answer(request, content, reply.api)
        return ids, answer[:-1] if answer and reply.cut_off else answer

    def _render(self, request: Request, reply: Reply) -> list[int]:
        stored = reply.name if request.api == reply.api == "responses" else None
        try:
            ids = self._server.render(request, stored)
        except Refusal:
            if request.api != "completions":
                self._require_chats()
            raise
        if stored:
            assert isinstance(reply.content, dict)
            self._server.remember(stored, reply.content["output"])
        return ids

    def _sendable(self, request: Request) -> Request:
        self._ledger.unread |= self._server.ignored(request)
        media: list[Any] = []
        key = bodies.TURNS_KEY[request.api]
        body = dict(request.body)
        body[key] = bodies.without_media(body[key], request.api, media)
        if media:
            remark = "Images, sounds and files, each replayed as a few tokens"
            self._ledger.remark(remark, count=len(media))
        earlier = bodies.previous_response(request)
        if earlier and not self._server.knows(earlier):
            del body["previous_response_id"]
            remark = "Requests that follow a response that the log lacks, sent alone"
            self._ledger.remark(remark)
        return Request(request.api, body)

    def _require_chats(self) -> None:
        try:
            self._question("chat/completions", "{}")
        except Refusal as reason:
            problem = f"vLLM renders no chat with this ({str(reason)[:200]})"
            advice = "give the server's flags, such as --chat-template"
            raise BadInput(self._name, f"{problem}: {advice}") from None

    def _render_question(self, api: Api, switches: str, *turns: Fields) -> list[int]:
        body = json.loads(switches) | {bodies.TURNS_KEY[api]: [_QUESTION, *turns]}
        return self._server.render(Request(api, body))

    def _answer(self, request: Request, reply: Fields, api: Api) -> list[int] | None:
        """Return a reply's ids with its end token, unless part of it is missing."""
        continues = request.body.get("continue_final_message")
        ids = None
        if request.api != "completions" and not continues:
            ids = self._as_a_turn(request, reply, api)
        thought = bodies.reasoning(reply).strip()[:64]
        if ids is not None:
            return ids if thought in self._tokenizer.decode(ids) else None
        text = bodies.gist(reply)
        return [*self._encode(text), _END_OF_TEXT] if text and not thought else None

    def _as_a_turn(self, request: Request, reply: Fields, api: Api) -> list[int] | None:
        """The renderer knows how the model writes reasoning and tool calls.

        So the reply is what it puts between a short question and the next cue.
        """
        keys = "chat_template_kwargs", *_SWITCHES[api] * (api == request.api)
        switches = json.dumps({k: request.body[k] for k in keys if k in request.body})
        turns = reply["output"] if api == "responses" else [reply]
        try:
            asked = self._question(api, switches)
            turns = bodies.without_media(turns, api, [])
            answered = self._render_question(api, switches, *turns)
        except Refusal:
            return None
        if answered[: len(asked)] != asked:
            return None
        ids = answered[len(asked) :]
        cue = len(os.path.commonprefix([asked[::-1], ids[::-1]]))
        for end in range(len(ids) - cue, len(ids)):
            if ids[end] in self._special:
                return ids[: end + 1]
        return [*ids[: len(ids) - cue], _END_OF_TEXT]

    def _encode(self, text: str) -> list[int]:
        # JSON can hold half of a surrogate pair, which no tokenizer takes.
        valid = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode(valid, add_special_tokens=False))
