"""The command line."""

import argparse
import errno
import io
import json
import os
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from kvpatch import __version__
from kvpatch.advise import commands as advise
from kvpatch.check import model as advise_check
from kvpatch.check.run import TIMEOUT_SECONDS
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
_PIN_FROM_VERSION = "use the series for this release (default: from vLLM's version)"
_PIN_OR_BEST = (
    "use the series for this release, or `best` for the one that brings the most "
    "wrong-output fixes (default: from vLLM's version)"
)
_PIN_MAIN = "the release whose series to use (default: the main pin)"
_ADVICE = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EACCES: "get permission for it",
    errno.EPERM: "get permission for it",
    errno.EROFS: "make it writable",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvpatch",
        description="Apply, verify and revert the KV-cache patch series for vLLM.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def names(command: argparse.ArgumentParser, option: str, text: str) -> None:
        command.add_argument(
            option,
            action="extend",
            type=lambda names: [name.strip() for name in names.split(",")],
            default=[],
            metavar="NAME",
            help=f"{text}; repeat it, or separate names with commas",
        )

    def add(
        name: str,
        run: Callable[[argparse.Namespace], Report],
        summary: str,
        details: str,
        *,
        target: bool = False,
        pin: str | None = _PIN_MAIN,
        only: str | None = None,
        reports: bool = True,
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            name,
            help=summary,
            description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {details}"),
            epilog="`kvpatch --help` lists the exit codes.",
        )
        command.set_defaults(run=run, json=False)
        if target:
            command.add_argument(
                "path",
                nargs="?",
                type=Path,
                metavar="PATH",
                help="a git checkout, a folder that holds vllm/, or a virtual "
                "environment (default: the vLLM installed in this environment)",
            )
            command.add_argument(
                "--python",
                metavar="EXE",
                help="the interpreter that vLLM is installed for (default: this one)",
            )
        if pin:
            command.add_argument("--pin", metavar="VERSION", help=pin)
        if only:
            names(command, "--only", only)
        if reports:
            command.add_argument("--json", action="store_true", help="print JSON")
        return command

    def flag(command: argparse.ArgumentParser, name: str, text: str) -> None:
        command.add_argument(name, action="store_true", help=text)

    def choice(command: argparse.ArgumentParser) -> None:
        flag(command, "--fixes", "every fix, and no feature but those of --only")
        names(command, "--skip", "not this patch, nor those that require it")

    add(
        "list",
        installer.list_patches,
        "list the patches of a pin",
        "Shows what each does, its severity, its upstream status and what it requires.",
    )

    command = add(
        "apply",
        installer.apply,
        "patch an installed vLLM or a git checkout",
        "In an install only vllm/ changes. A checkout gets one commit a patch, with "
        "tests and docs, merged three-way if it has drifted. Without --what-fits, "
        "every patch goes in or nothing changes, and a second run changes nothing.",
        target=True,
        pin=_PIN_OR_BEST,
        only="only this patch and those that it requires",
    )
    choice(command)
    flag(command, "--what-fits", "leave out what conflicts, and list it by severity")
    flag(command, "--dry-run", "check everything and write nothing")
    flag(command, "--signoff", "checkout: add your Signed-off-by to each commit")
    flag(command, "--force", "install: patch files that were edited since installing")

    command = add(
        "status",
        installer.status,
        "say whether each patch is applied, absent or conflicting",
        "Judges by the files' content. Exits 0 only if every patch is applied.",
        target=True,
        pin=_PIN_OR_BEST,
        only="only this patch and those that it requires",
    )
    choice(command)

    command = add(
        "revert",
        installer.revert,
        "undo apply",
        "An install gets its exact bytes back. A checkout loses the commits that apply "
        "made if they are on top and not pushed, and otherwise gains commits that "
        "revert them. Your own commits always stay.",
        target=True,
        pin=_PIN_OR_BEST,
        only="only this patch, which none that stays may require",
    )
    flag(command, "--dry-run", "check everything and write nothing")
    flag(command, "--force", "install: discard edits made to patched files")

    command = add(
        "check",
        advise_check.check,
        "find which of the series' faults and features a vLLM has",
        "Runs short probes in vLLM's interpreter, on any release or fork, with no GPU, "
        "model or network. A probe that can't run says unknown.",
        target=True,
        pin=None,
        only="only this probe, or the probes of this patch",
    )
    command.add_argument(
        "--timeout",
        type=float,
        default=TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="give up after this long (default: %(default)s)",
    )
    advise_check.add_arguments(command)

    command = add(
        "advise",
        advise.advise,
        "predict what the series and each unit gain on your model and traffic",
        "Replays the traffic through vLLM's real scheduler, stock and patched, with no "
        "GPU or weights, and changes nothing. Ends with the flags to use.",
        pin=_PIN_FROM_VERSION,
    )
    advise.add_arguments(command)

    command = add(
        "verify",
        verify.verify,
        "test that a running server says the same from its cache as from nothing",
        "Sends a bounded script under salts of its own, and compares warm with cold "
        "logprobs. Exits 0 for right, 1 for wrong and 7 for can't tell. The API key "
        "comes from VLLM_API_KEY.",
        pin=None,
    )
    verify.add_arguments(command)

    add(
        "fetch",
        maintainer.fetch,
        "download a pin's sdist",
        "Uses pip's index, verifies the sha256 and prints the cached file's path.",
        reports=False,
    )

    command = add(
        "import",
        maintainer.import_,
        "lay down .work/v<pin>: the release plus one commit a patch",
        "Brings an existing tree up to date, and keeps work that is not exported.",
        reports=False,
    )
    flag(command, "--force", "discard work that is not exported")

    command = add(
        "export",
        maintainer.export,
        "write the commits in .work/v<pin> to patches/v<pin>",
        "Each commit names its file with a `Patch-Name: NAME` line. Prints the files "
        "that change.",
        reports=False,
    )
    flag(command, "--check", "write nothing, and exit 1 if a file would change")
    flag(command, "--force", "overwrite changes to patches/ since the last import")
    flag(command, "--share", "fixes tier: name other releases' files wherever they fit")

    command = add(
        "backport",
        maintainer.backport,
        "try patches on other releases",
        "Cherry-picks each in .work/v<VERSION>, exports it and runs its tests. After "
        "a conflict, finish the cherry-pick there and run the same command again. A "
        "release with no series gets one, for fixes only.",
        pin="the series to take from (default: the nearest that has the patch)",
    )
    command.add_argument("names", nargs="+", metavar="NAME", help="patches, in order")
    command.add_argument(
        "--to", nargs="+", required=True, metavar="VERSION", help="the releases"
    )
    flag(command, "--no-test", "don't run the patches' tests")

    command = add(
        "rebase",
        maintainer.rebase,
        "start a new pin from an existing series",
        "Says which patches the new release no longer needs, then runs git rebase in "
        ".work/v<VERSION>. After a conflict, finish the rebase there and export.",
        pin="the series to start from (default: the main pin)",
    )
    command.add_argument("version", metavar="VERSION", help="the new vLLM release")
    command.add_argument(
        "--sha256",
        type=str.lower,
        help="the checksum of its sdist (default: the package index's)",
    )
    command.add_argument(
        "--python",
        metavar="EXE",
        help="an interpreter with vLLM's dependencies, for the probes",
    )
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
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
    args = _parse(list(sys.argv[1:] if argv is None else argv))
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
    except BrokenPipeError:  # As under `| head`. Python would flush again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return report.code


def _fail(args: argparse.Namespace, code: Exit, message: str) -> int:
    note(message)
    if args.json:
        print(json.dumps({"error": message, "exit_code": code}, indent=2))
    return code
