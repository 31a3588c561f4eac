"""The command line of `check`."""

from kvpatch.check import model
from kvpatch.check.run import TIMEOUT_SECONDS
from kvpatch.command import Commands


def declare(parser: Commands) -> None:
    command = parser.add(
        "check",
        model.check,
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
    model.add_arguments(command)
