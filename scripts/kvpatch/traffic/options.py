"""How a trace is read, and the flags for that, which every command shares."""

import argparse
from dataclasses import dataclass

from kvpatch.command import Command, whole_number

PARTIAL_BLOCK = {
    "continued": "the conversation's next, longer prompt is taken to continue it",
    "own": "only a resend is taken to share it",
    "dropped": "it is cut off",
}


@dataclass(frozen=True)
class Options:
    max_reply: int = 8
    """The length of a reply that no prompt can reuse, as the trace has no text."""
    block_size: int | None = None
    max_records: int | None = None
    """Keeps that many of the file's records from the top."""
    max_requests: int | None = None
    """A longer trace is sampled by conversation."""
    tail: int | None = None
    partial_block: str = "continued"
    stagger: float = 20
    """Seconds between the starts of sessions that each have a clock of their own."""
    max_model_len: int | None = None
    """Longer prompts are left out, and replies end there, as on the server."""


def add_flags(command: Command) -> None:
    add, positive = command.value, whole_number(1)
    text = "sample a longer trace by conversation, and shrink the pool to match"
    add("--max-requests", "N", text, positive, default=2000)
    add("--trace-lines", "N", "replay the first N records only", positive)
    add(
        "--trace-block",
        "TOKENS",
        "tokens for each hash id, where the trace doesn't say "
        "(default: 64 for sessions, 512 for Mooncake's format)",
        positive,
    )
    add(
        "--trace-tail",
        "TOKENS",
        "with hash ids: tokens at a prompt's end that its follow-up replaces "
        "(default: what the trace shows)",
        whole_number(0),
    )
    add(
        "--trace-reply",
        "TOKENS",
        "with hash ids: cut replies, which no later prompt can reuse, to this "
        "length; also the length of a reply that a log lacks",
        positive,
        default=Options.max_reply,
    )
    add(
        "--trace-partial-block",
        "|".join(PARTIAL_BLOCK),
        "in Mooncake's format, a prompt's last partial block is continued by the "
        "next turn, is that prompt's own, or is dropped",
        choices=PARTIAL_BLOCK,
        default=Options.partial_block,
    )
    text = "start sessions this far apart, if all their clocks start at the same time"
    add("--trace-stagger", "SECONDS", text, whole_number(0), default=Options.stagger)


def from_flags(args: argparse.Namespace) -> Options:
    return Options(
        max_reply=args.trace_reply,
        block_size=args.trace_block,
        max_records=args.trace_lines,
        max_requests=args.max_requests,
        tail=args.trace_tail,
        partial_block=args.trace_partial_block,
        stagger=args.trace_stagger,
    )
