"""The command line of `verify`."""

import math
from argparse import ArgumentTypeError

from kvpatch.command import Commands
from kvpatch.verify import commands
from kvpatch.verify.plan import LENGTH


def _positive(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise ArgumentTypeError("give a number above 0, and up to a million")
    return float(text)


def _count(text: str) -> int:
    return math.ceil(_positive(text))


def declare(parser: Commands) -> None:
    command = parser.add(
        "verify",
        commands.verify,
        "test that a running server says the same from its cache as from nothing",
        "Sends a bounded script under salts of its own, and compares warm with cold "
        "logprobs. Exits 0 for right, 1 for wrong and 7 for can't tell. The API key "
        "comes from VLLM_API_KEY.",
    )
    add = command.add_argument
    add("url", metavar="URL", help="one vLLM server, such as http://localhost:8000")
    add("--model", help="the served model to ask (default: the first)")
    for option, text in [
        ("--length", f"the longest prompts pass this window (default: {LENGTH})"),
        ("--block-size", "the server's largest block (default: from /metrics)"),
        ("--unit", "its --prefix-match-unit (default: from /metrics)"),
    ]:
        add(option, type=_count, metavar="TOKENS", help=text)
    add("--seed", type=int, default=0, help="for the prompts (default: %(default)s)")
    for option, default, text in [
        ("--timeout", 120, "for each request (default: %(default)s)"),
        ("--time-limit", 3600, "for all of them (default: %(default)s)"),
    ]:
        add(option, type=_positive, default=default, metavar="SECONDS", help=text)
    command.flag("--dry-run", "only say how many tokens it would send")
