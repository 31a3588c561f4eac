"""What a command prints."""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvpatch.errors import Exit

Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Report:
    lines: list[str]
    fields: dict[str, Any] = field(default_factory=dict)
    """What --json prints instead of the lines."""
    code: Exit = Exit.OK


def _padded(rows: Rows, labels: int | None) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    labels = len(widths) if labels is None else labels
    return [
        [
            *map(str.ljust, row[:labels], widths),
            *map(str.rjust, row[labels:], widths[labels:]),
        ]
        for row in rows
    ]


def columns(rows: Rows, labels: int | None = None) -> list[str]:
    """Align a table. Columns after the first `labels` hold figures, and go right."""
    return ["  ".join(row).rstrip() for row in _padded(rows, labels)]


def markdown(
    header: Sequence[str], rows: Rows, labels: int | None = None, *, pad: bool = True
) -> list[str]:
    """As `columns`, in Markdown. Padding makes it read in a terminal too."""
    labels = len(header) if labels is None else labels
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    table = [header, rule, *rows]
    if pad:
        top, rule, *body = _padded(table, labels)
        table = [top, [cell.replace(" ", "-") for cell in rule], *body]
    return [f"| {' | '.join(row)} |" for row in table]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def command_for(args: Namespace, verb: str, *options: str) -> str:
    """Return a kvpatch command that works on the same vLLM as this run."""
    words = ["kvpatch", verb, *([str(args.path)] if args.path else [])]
    words += ["--python", args.python] if args.python else []
    if verb != "check" and getattr(args, "pin", None):
        words += ["--pin", args.pin]
    return shlex.join([*words, *options])
