"""The command line of `advise`."""

from kvpatch.advise import commands
from kvpatch.command import PIN_FROM_VERSION, Commands


def declare(parser: Commands) -> None:
    command = parser.add(
        "advise",
        commands.advise,
        "predict what the series and each unit gain on your model and traffic",
        "Replays the traffic through vLLM's real scheduler, stock and patched, with no "
        "GPU or weights, and changes nothing. Ends with the flags to use.",
    )
    command.pin(PIN_FROM_VERSION)
    commands.add_arguments(command)
