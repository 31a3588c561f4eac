"""The command line of `check`."""

from pathlib import Path

from kvpatch.check import commands
from kvpatch.check.run import TIMEOUT_SECONDS
from kvpatch.command import Commands


def declare(parser: Commands) -> None:
    command = parser.add(
        "check",
        commands.check,
        "find which of the series' faults and features a vLLM has",
        "Runs short probes in vLLM's interpreter, on any release or fork, with no GPU, "
        "model or network. A probe that can't run says unknown.",
    )
    command.target()
    command.names("--only", "only this probe, or the probes of this patch")
    command.add_argument(
        "--timeout",
        type=float,
        default=TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="give up after this long (default: %(default)s)",
    )
    command.usage = "%(prog)s [PATH | MODEL] [options] [-- flags of vllm serve]"
    command.set_defaults(serve_flags=None)
    command.add_argument(
        "--vllm",
        type=Path,
        metavar="PATH",
        help="the PATH, when a MODEL stands in its place: a folder, a config.json or "
        "a name on the hub. Faults that it can't reach with its flags are set aside",
    )
    command.add_argument(
        "--scheduler-cls",
        metavar="MODULE.CLASS",
        help="probe this scheduler, such as a platform plugin's, instead of vLLM's "
        "(default: the one in the flags of vllm serve)",
    )
