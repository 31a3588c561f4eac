"""The command line."""

import argparse
from collections.abc import Sequence

from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.fetch import sdist_path
from kvpatch.pins import get_pin
from kvpatch.work import export_series, import_series


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kvpatch")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("fetch", "import", "export"):
        command = commands.add_parser(name)
        command.add_argument("--pin")
        if name != "fetch":
            command.add_argument("--force", action="store_true")
        if name == "export":
            command.add_argument("--check", action="store_true")
    args = parser.parse_args(argv)
    try:
        pin = get_pin(args.pin)
        if args.command == "fetch":
            print(sdist_path(pin))
        elif args.command == "import":
            print(import_series(pin, force=args.force))
        else:
            changed = export_series(pin, check=args.check, force=args.force)
            for path in changed:
                print(path)
            if changed and args.check:
                return Exit.DIFFERS
    except KvpatchError as error:
        note(str(error))
        return error.code
    return Exit.OK
