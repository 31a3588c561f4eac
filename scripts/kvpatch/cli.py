"""The command line."""

import argparse
import errno
import io
import json
import os
import signal
import sys
from collections.abc import Sequence

from kvpatch import __version__
from kvpatch.advise import commands as advise
from kvpatch.check import commands as check
from kvpatch.command import Command
from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.installer import commands as installer
from kvpatch.maintainer import commands as maintainer
from kvpatch.report import Report
from kvpatch.verify import commands as verify

_EPILOG = """\
examples:
  kvpatch apply                   patch the vLLM installed in this environment
  kvpatch apply ~/vllm --signoff  one commit a patch on a git checkout
  kvpatch apply --fixes           the fixes, and no feature
  kvpatch apply --only NAME       one patch, with those that it requires
  kvpatch apply --pin best --what-fits
                                  a nightly or a fork: as much as it takes
  kvpatch check                   which faults does this vLLM have?
  kvpatch verify URL              is a running server's cached output right?

exit codes:
  0    done, or nothing to do
  1    status: a patch is not applied; check: a fault is present;
       verify: wrong; export --check: a file differs; backport: a test fails
  2    wrong arguments
  3    no vLLM there, or no series for its version
  4    a conflict, an edited file or a dirty checkout is in the way
  5    no git, no network, a wrong checksum, a read-only folder or a full disk;
       verify: the server is down, slow or refuses
  6    the pins table, a series file or a patch is malformed
  7    check: no fault found, but a probe could not run; verify: can't tell
  130  interrupted

environment:
  KVPATCH_CACHE    where downloads are kept (default: ~/.cache/kvpatch)
  KVPATCH_PATCHES  a patches folder to use instead of the one that kvpatch carries
  VLLM_API_KEY     the key that verify sends
"""
_ADVICE = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EACCES: "get permission for it",
    errno.EPERM: "get permission for it",
    errno.EROFS: "make it writable",
}


def _parser() -> argparse.ArgumentParser:
    parser = Command(
        prog="kvpatch",
        description="Apply, verify and revert the KV-cache patch series for vLLM.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    for package in (installer, check, advise, verify, maintainer):
        package.declare(parser)
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    """For the commands that take a model, what follows `--` is `vllm serve`'s."""
    parser, serve_flags = _parser(), None
    if argv[:1] not in (["advise"], ["check"]):
        return parser.parse_args(argv)
    if "--" in argv:
        split = argv.index("--")
        after = argv[split + 1 :]
        is_path = argv[0] == "check" and after and not after[0].startswith("-")
        if not is_path:
            argv, serve_flags = argv[:split], after
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(
            f"unrecognized arguments: {' '.join(unknown)} "
            "(the flags of vllm serve go after --)"
        )
    if serve_flags is not None:
        args.serve_flags = serve_flags
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(list(sys.argv[1:] if argv is None else argv))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path may hold any bytes.
        sys.stdout.reconfigure(errors="backslashreplace")
    # `docker stop` and `timeout` then roll back, as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report: Report = args.run(args)
    except KvpatchError as error:
        return _fail(args, error.code, str(error))
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "mend that")
        return _fail(args, Exit.ENVIRONMENT, f"{error}: {advice} and run again")
    except KeyboardInterrupt:
        return _fail(args, Exit.INTERRUPTED, "interrupted: run the command again")
    finally:
        signal.signal(signal.SIGTERM, previous)
    lines = [json.dumps(report.fields, indent=2)] if args.json else report.lines
    try:
        print("".join(f"{line}\n" for line in lines), end="", flush=True)
    except OSError as error:
        # Python would flush again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # As under `| head`.
            note(f"can't print the result: {error}")
            return Exit.ENVIRONMENT
    return report.code


def _fail(args: argparse.Namespace, code: Exit, message: str) -> int:
    note(message)
    if args.json:
        print(json.dumps({"error": message, "exit_code": code}, indent=2))
    return code
