"""Text and chats into token ids, by a model's own tokenizer and chat template."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kvpatch.traffic.files import BadInput
from kvpatch.traffic.records import Chat, Message, Reply

_CACHED_PIECES = 1 << 16
_END_OF_TEXT = (1 << 31) - 1
"""Stands for a reply's last token where that is unknown. It never has KV."""


@dataclass(frozen=True)
class Source:
    """Where a tokenizer comes from, by the names of `vllm serve`'s flags."""

    tokenizer: str
    revision: str | None = None
    trust_remote_code: bool = False
    chat_template: str | None = None
    """A file, or the template itself."""
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


class Tokenizer:
    def __init__(self, source: Source) -> None:
        from transformers import AutoTokenizer

        self._source = source
        self._template = source.chat_template
        if self._template and "{" not in self._template:
            try:
                self._template = Path(self._template).read_text(encoding="utf-8")
            except (OSError, ValueError) as error:
                problem = f"{error}: give --chat-template a UTF-8 file"
                raise BadInput(source.chat_template, problem) from None
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(
                source.tokenizer,
                revision=source.revision,
                trust_remote_code=source.trust_remote_code,
            )
            # With no tokenizer files, transformers builds one with no vocabulary.
            if len(set(self._tokenizer.encode("a b", add_special_tokens=False))) < 2:
                raise ValueError("it has no vocabulary")
        except Exception as error:
            reason = " ".join(str(error).split())[:200]
            problem = f"no tokenizer loads ({reason}): name one with --tokenizer"
            raise BadInput(source.tokenizer, problem) from None
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        self._special = {number for number, token in added.items() if token.special}
        # No token spans one of these, so each turn of a chat is encoded only once.
        marks = [
            re.escape(token.content)
            for token in added.values()
            if token.special and not (token.lstrip or token.normalized)
        ]
        self._marks = re.compile("|".join(marks) or "(?!)")
        self._encode_piece = functools.lru_cache(_CACHED_PIECES)(self._encode_plainly)

    def encode(self, prompt: Chat | str, reply: Reply) -> tuple[Any, Any]:
        """Return the ids of a prompt, and of its reply if the log has that."""
        content = reply.content
        if isinstance(prompt, str):
            ids = self._tokenizer.encode(_valid(prompt), verbose=False)
        else:
            text = self._render(prompt.messages, prompt.options)
            ids = self._encode(text)
            if isinstance(content, str):
                content = {"role": "assistant", "content": content}
            if isinstance(content, dict):
                # The template knows how the model writes reasoning and tool calls.
                options = prompt.options | {"add_generation_prompt": False}
                answered = self._render([*prompt.messages, content], options)
                if answered.startswith(text):
                    return ids, self._ended(self._encode(answered[len(text) :]), reply)
        if isinstance(content, dict):
            content = content["content"]
        if isinstance(content, str):
            return ids, self._ended(self._encode(content), reply)
        return ids, content

    def _ended(self, ids: Any, reply: Reply) -> Any:
        """End a reply where the model stopped: a template may add a newline."""
        for end in range(max(len(ids) - 2, 0), len(ids)):
            if ids[end] in self._special:
                return ids[: end + (not reply.cut_off)]
        return ids if reply.cut_off else np.append(ids, _END_OF_TEXT)

    def _render(self, messages: list[Message], options: dict[str, Any]) -> str:
        if not (self._template or self._tokenizer.chat_template):
            raise ValueError(
                f"{self._source.tokenizer} has no chat template: "
                "name one with --chat-template"
            )
        defaults = {"add_generation_prompt": not options.get("continue_final_message")}
        options = defaults | self._source.default_chat_template_kwargs | options
        options |= {"chat_template": self._template, "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # A template raises what it likes.
            raise TemplateRefusal(" ".join(str(error).split())[:200]) from None

    def _encode(self, text: str) -> Any:
        starts = [0, *(mark.start() for mark in self._marks.finditer(text))]
        ends = [*starts[1:], len(text)]
        pieces = (text[start:end] for start, end in zip(starts, ends, strict=True))
        return np.concatenate([self._encode_piece(piece) for piece in pieces])

    def _encode_plainly(self, text: str) -> Any:
        ids = self._tokenizer.encode(
            _valid(text), add_special_tokens=False, verbose=False
        )
        return np.array(ids, np.int32)


class TemplateRefusal(Exception):
    """The chat template rejects a request, as the server would."""


def _valid(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
