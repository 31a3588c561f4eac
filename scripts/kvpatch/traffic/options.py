"""How a trace is read, and the flags for that, which every command shares."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

PARTIAL_BLOCK = ("continued", "own", "dropped")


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


def whole_number(least: int, most: int = 1 << 24) -> Callable[[str], int]:
    """An argparse type."""

    def parse(text: str) -> int:
        digits = text.strip()
        if not digits.isdecimal():
            raise argparse.ArgumentTypeError(f"`{text}` is not a whole number")
        if len(digits) > 20 or int(digits) > most:
            raise argparse.ArgumentTypeError(f"the limit is {most:,}")
        if int(digits) < least:
            raise argparse.ArgumentTypeError(f"give {least} or more")
        return int(digits)

    return parse


def add_flags(add: Callable[..., Any], max_requests: int | None) -> None:
    """`add` is a parser's `add_argument`."""
    add(
        "--max-requests",
        type=whole_number(1),
        default=max_requests,
        metavar="N",
        help="sample a longer trace by conversation, and shrink the pool to match "
        f"(default: {max_requests or 'no limit'})",
    )
    add(
        "--trace-lines",
        type=whole_number(1),
        metavar="N",
        help="replay the first N records only",
    )
    add(
        "--trace-block",
        type=whole_number(1),
        metavar="TOKENS",
        help="tokens for each hash id, where the trace doesn't say "
        "(default: 64 for sessions, 512 for Mooncake's format)",
    )
    add(
        "--trace-tail",
        type=whole_number(0),
        metavar="TOKENS",
        help="with hash ids: tokens at a prompt's end that its follow-up replaces "
        "(default: what the trace shows)",
    )
    add(
        "--trace-reply",
        type=whole_number(1),
        default=Options.max_reply,
        metavar="TOKENS",
        help="with hash ids: cut replies, which no later prompt can reuse, to this "
        "length; also the length of a reply that a log lacks (default: %(default)s)",
    )
    add(
        "--trace-partial-block",
        choices=PARTIAL_BLOCK,
        default=Options.partial_block,
        help="in Mooncake's format, a prompt's last partial block is continued by the "
        "next turn, is that prompt's own, or is dropped (default: %(default)s)",
    )
    add(
        "--trace-stagger",
        type=whole_number(0),
        default=Options.stagger,
        metavar="SECONDS",
        help="start sessions this far apart, if all their clocks start at the same "
        "time (default: %(default)s)",
    )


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
