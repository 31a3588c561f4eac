"""Makes a call of each recorded request."""

from collections import Counter
from typing import Any

import numpy as np
from msgspec.structs import replace

from kvpatch.traffic import texts
from kvpatch.traffic.calls import Call
from kvpatch.traffic.files import Ledger
from kvpatch.traffic.options import Options
from kvpatch.traffic.records import Blocks, Record, Reply

_CUE = 32
"""No template ends a prompt with more tokens of its own."""
_SLACK = 2
"""Tokens by which a reply's count may differ, for how it ended."""
_LEAST_ENDINGS = 3
"""Fewer replies may end alike by chance."""


class Writer:
    def __init__(
        self, options: Options, tail: int, end_tokens: set[int], ledger: Ledger
    ) -> None:
        self.calls: list[Call] = []
        self.endings: list[list[int]] = []
        """Each call's last prompt tokens, if the trace has them."""
        self.cached: dict[int, float] = {}
        """By a call's index, the tokens that the log says were cached."""
        self._options = options
        self._ledger = ledger
        self._end_tokens = list(end_tokens)
        self._texts = texts.Texts(tail)

    def add_blocks(self, record: Record, follows_an_opening: bool | None) -> None:
        """`follows_an_opening` is None where the file names its conversations."""
        prompt = record.prompt
        assert isinstance(prompt, Blocks)
        whole = prompt.length // prompt.block_size
        continued = True
        if follows_an_opening is not None and len(prompt.ids) > whole:
            # What follows a common opening comes from another conversation.
            assumed = self._options.partial_block
            continued = assumed == "continued" and not follows_an_opening
            if assumed == "dropped" and whole:
                prompt = replace(prompt, length=whole * prompt.block_size)
        if room := self._room_for_reply(prompt.length):
            runs = self._texts.of_blocks(prompt, record.scope, continued)
            length = min(record.reply.length or 1, self._options.max_reply, room)
            self.calls.append(Call(runs, self._texts.new(length), record.session))

    def add_ids(self, record: Record) -> None:
        prompt: Any = record.prompt
        reply = record.reply.content if isinstance(record.reply.content, list) else []
        if not len(prompt):
            raise ValueError("the prompt has no token")
        if not (room := self._room_for_reply(len(prompt))):
            return
        logged, session = record.reply, record.session
        ends = tuple(np.flatnonzero(np.isin(prompt, self._end_tokens)).tolist())
        self.endings.append(list(prompt[-_CUE:]))
        if logged.cached is not None:
            self.cached[len(self.calls)] = logged.cached
        if (counted := logged.prompt_length) and counted != len(prompt):
            self._ledger.remark(
                "Prompts whose length is not what the log's `usage` says",
                detail=f"That has {len(prompt):,} tokens, not {counted:,}. "
                "The server had another model or other flags, or the log lacks part of "
                "the request, so the hits may be wrong.",
            )
        same_tokenizer = logged.prompt_length == len(prompt)
        if not reply or _is_not_all(reply, logged, same_tokenizer):
            self._ledger.remark("Replies whose text is not in the log, so never reused")
            unknown = self._texts.new(
                min(logged.length or self._options.max_reply, room)
            )
            runs = self._texts.of_ids(prompt, record.scope)
            self.calls.append(Call(runs, unknown, session, (), ends))
            return
        if logged.length and same_tokenizer:
            reply = reply[: logged.length]
        runs = self._texts.of_ids(np.concatenate([prompt, reply[:room]]), record.scope)
        asked, (*start, end) = texts.split(runs, len(prompt))
        self.calls.append(Call(asked, end, session, tuple(start), ends))

    def _room_for_reply(self, prompt_length: int) -> int:
        most = self._options.max_model_len or 1 << 60
        if prompt_length >= most:
            self._ledger.remark(f"Prompts of {most:,} tokens or more, left out")
        return max(most - prompt_length, 0)


def usual_end(records: list[Record]) -> set[int]:
    """With no tokenizer, the end-of-turn token is that on which most replies end.

    Where the trace tells which were cut off, any other one is enough to show it.
    """
    replies = [record.reply.content for record in records if not record.reply.cut_off]
    lasts = Counter(reply[-1] for reply in replies if reply and isinstance(reply, list))
    enough = _LEAST_ENDINGS if len(replies) == len(records) else 1
    least = max(lasts.total() / 2, enough)
    return {token for token, count in lasts.items() if count >= least}


def _is_not_all(ids: list[int], reply: Reply, same_tokenizer: bool) -> bool:
    """Whether the log's count shows that the model wrote other tokens than these."""
    if reply.length and same_tokenizer:
        return abs(reply.length - len(ids)) > _SLACK
    # A reply much longer than its text began with reasoning that the log hides.
    return (reply.length or 0) > 2 * len(ids) + 16
