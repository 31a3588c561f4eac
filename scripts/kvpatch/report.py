"""What a command prints."""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvpatch.errors import Exit
from kvpatch.target import Target


@dataclass(frozen=True)
class Report:
    lines: list[str]
    fields: dict[str, Any] = field(default_factory=dict)
    """What --json prints instead of the lines."""
    code: Exit = Exit.OK


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def about(target: Target) -> dict[str, Any]:
    return {
        "path": str(target.root),
        "kind": "checkout" if target.is_checkout else "install",
        "version": target.version(),
    }


def command_for(args: Namespace, verb: str, *options: str) -> str:
    """Return a kvpatch command that works on the same vLLM as this run."""
    words = ["kvpatch", verb, *([str(args.path)] if args.path else [])]
    words += ["--python", args.python] if args.python else []
    if verb != "check" and getattr(args, "pin", None):
        words += ["--pin", args.pin]
    return shlex.join([*words, *options])


def title(target: Target) -> str:
    place = "the git checkout " if target.is_checkout else ""
    return f"vLLM {target.version() or '(version unknown)'} in {place}{target.root}"
