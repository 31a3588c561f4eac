"""The command line of `advise`."""

import re
from argparse import ArgumentTypeError
from pathlib import Path

from kvpatch.advise import commands
from kvpatch.command import PIN_FROM_VERSION, Commands
from kvpatch.traffic import options

MAX_REQUESTS = 2000
_PREFIXES = " kmgt"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?b)?|b)?", re.IGNORECASE)


def _bytes(text: str) -> int:
    """As `vllm serve` reads sizes: 40G is 40 GiB, and 40g is 40 GB."""
    match = _SIZE.fullmatch(text.strip())
    if not match or not float(match[1]):
        raise ArgumentTypeError(f"`{text}` is not a size such as 40GiB")
    prefix, suffix = match[2] or " ", (match[3] or "").lower()
    base = 1024 if suffix == "ib" or (not suffix and prefix.isupper()) else 1000
    return max(int(float(match[1]) * base ** _PREFIXES.index(prefix.lower())), 1)


def _tokens(text: str) -> int:
    """vLLM's log groups the digits with commas."""
    digits = text.replace(",", "") if re.fullmatch(r"\d+(,\d{3})+", text) else text
    return options.whole_number(1, 1 << 40)(digits)


def _units(text: str) -> list[int]:
    return [options.whole_number(1)(unit) for unit in text.split(",")]


def declare(parser: Commands) -> None:
    command = parser.add(
        "advise",
        commands.advise,
        "predict what the series and each unit gain on your model and traffic",
        "Replays the traffic through vLLM's real scheduler, stock and patched, with no "
        "GPU or weights, and changes nothing. Ends with the best row, and its trade.",
    )
    command.pin(PIN_FROM_VERSION)
    command.usage = "%(prog)s [MODEL] [options] [-- flags of vllm serve]"
    command.set_defaults(serve_flags=[])
    add = command.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a folder, a config.json or a name on the hub; no weights are read",
    )
    add(
        "--layout",
        metavar="LINE|LOG",
        help="the `KV cache layout:` line that a patched server logs, or a file that "
        "holds it; MODEL then gives only the tokenizer. `model` builds it from MODEL "
        "(default: the line in --trace, if that has one, and else `model`)",
    )
    add(
        "--device",
        choices=("gpu", "cpu"),
        default="gpu",
        help="whose attention backends to assume: an H100's (the default) or a CPU's",
    )
    pool = command.add_mutually_exclusive_group().add_argument
    pool(
        "--kv-cache-memory",
        type=_bytes,
        metavar="SIZE",
        help="the pool on a GPU, as 40GiB: the log's `Available KV cache memory`",
    )
    pool(
        "--kv-cache-tokens",
        type=_tokens,
        metavar="N",
        help="the pool in tokens: the log's `GPU KV cache size`",
    )
    command.flag(
        "--fresh-pool",
        "start as a new server does, and not with a pool that has filled",
    )
    add(
        "--units",
        type=_units,
        metavar="N,N",
        help="the units to try (default: from 16 up, those that divide every block)",
    )
    add(
        "--vllm",
        type=Path,
        metavar="PATH",
        help="a git checkout, a folder that holds vllm/, or a virtual environment "
        "(default: the vLLM installed in this environment)",
    )
    command.python()
    add = command.add_argument_group("traffic").add_argument
    add(
        "--trace",
        metavar="FILE",
        help="vLLM's request log; or JSON: OpenAI's or Anthropic's requests, LiteLLM's "
        "log, ShareGPT, token ids, Mooncake's format or sessions; may be compressed "
        "(default: built-in traffic)",
    )
    options.add_flags(add, MAX_REQUESTS)
