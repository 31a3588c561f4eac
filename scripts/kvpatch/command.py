"""A command line or a subcommand, and the options that several of them share."""

import inspect
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from kvpatch.report import Report

PIN_FROM_VERSION = "use the series for this release (default: from vLLM's version)"
TARGET = (
    "a git checkout, a folder that holds vllm/, or a virtual environment "
    "(default: the vLLM installed in this environment)"
)
_VLLMS_PYTHON = "the interpreter that vLLM is installed for (default: this one)"
MAIN_PIN = "the release whose series to use (default: the main pin)"


def whole_number(least: int, most: int = 1 << 24) -> Callable[[str], int]:
    """An argparse type."""

    def parse(text: str) -> int:
        digits = text.strip()
        if not digits.isdecimal():
            raise ArgumentTypeError(f"`{text}` is not a whole number")
        if len(digits) > 20 or int(digits) > most:
            raise ArgumentTypeError(f"the limit is {most:,}")
        if int(digits) < least:
            raise ArgumentTypeError(f"give {least} or more")
        return int(digits)

    return parse


def separated(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """An argparse type for values with commas between."""
    return lambda text: [parse(part) for part in text.split(",")]


class Command(ArgumentParser):
    def flag(self, option: str, text: str) -> None:
        self.add_argument(option, action="store_true", help=text)

    def value(
        self, option: str, metavar: str, text: str, kind: Any = str, **more: Any
    ) -> None:
        """`kind` parses the value. The help gives the default, if there is one."""
        if more.get("default") not in (None, []):
            text += " (default: %(default)s)"
        self.add_argument(option, metavar=metavar, help=text, type=kind, **more)

    def names(self, option: str, text: str) -> None:
        text += "; repeat it, or separate names with commas"
        self.value(
            option, "NAME", text, separated(str.strip), action="extend", default=[]
        )

    def pin(self, text: str = MAIN_PIN) -> None:
        self.value("--pin", "VERSION", text)

    def python(self, text: str = _VLLMS_PYTHON) -> None:
        self.value("--python", "EXE", text)

    def target(self) -> None:
        self.value("path", "PATH", TARGET, Path, nargs="?")
        self.python()

    @cached_property
    def _commands(self) -> Any:
        return self.add_subparsers(metavar="COMMAND", required=True)

    def add(
        self, name: str, run: Callable[[Namespace], Report], json: bool = True
    ) -> "Command":
        """The docstring of `run` is the command's help."""
        text = inspect.getdoc(run) or ""
        command: Command = self._commands.add_parser(
            name,
            help=text.partition("\n")[0],
            description=text,
            epilog="`kvpatch --help` lists the exit codes.",
        )
        command.set_defaults(run=run, json=False)
        if json:
            command.flag("--json", "print JSON")
        return command
