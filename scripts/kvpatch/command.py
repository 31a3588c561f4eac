"""A subcommand, and the options that several of them share."""

import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvpatch.report import Report

PIN_FROM_VERSION = "use the series for this release (default: from vLLM's version)"
MAIN_PIN = "the release whose series to use (default: the main pin)"


class Command(ArgumentParser):
    def flag(self, option: str, text: str) -> None:
        self.add_argument(option, action="store_true", help=text)

    def names(self, option: str, text: str) -> None:
        self.add_argument(
            option,
            action="extend",
            type=lambda names: [name.strip() for name in names.split(",")],
            default=[],
            metavar="NAME",
            help=f"{text}; repeat it, or separate names with commas",
        )

    def pin(self, text: str = MAIN_PIN) -> None:
        self.add_argument("--pin", metavar="VERSION", help=text)

    def python(
        self,
        text: str = "the interpreter that vLLM is installed for (default: this one)",
    ) -> None:
        self.add_argument("--python", metavar="EXE", help=text)

    def target(self) -> None:
        self.add_argument(
            "path",
            nargs="?",
            type=Path,
            metavar="PATH",
            help="a git checkout, a folder that holds vllm/, or a virtual "
            "environment (default: the vLLM installed in this environment)",
        )
        self.python()


class Commands:
    """Where each package declares its commands."""

    def __init__(self, parser: ArgumentParser) -> None:
        self._subparsers: Any = parser.add_subparsers(
            metavar="COMMAND", required=True, parser_class=Command
        )

    def add(
        self,
        name: str,
        run: Callable[[Namespace], Report],
        summary: str,
        details: str,
        *,
        json: bool = True,
    ) -> Command:
        command: Command = self._subparsers.add_parser(
            name,
            help=summary,
            description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {details}"),
            epilog="`kvpatch --help` lists the exit codes.",
        )
        command.set_defaults(run=run, json=False)
        if json:
            command.flag("--json", "print JSON")
        return command
