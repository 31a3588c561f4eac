"""The command line of `verify`."""

from kvpatch.command import Commands
from kvpatch.verify import commands


def declare(parser: Commands) -> None:
    command = parser.add(
        "verify",
        commands.verify,
        "test that a running server says the same from its cache as from nothing",
        "Sends a bounded script under salts of its own, and compares warm with cold "
        "logprobs. Exits 0 for right, 1 for wrong and 7 for can't tell. The API key "
        "comes from VLLM_API_KEY.",
    )
    commands.add_arguments(command)
