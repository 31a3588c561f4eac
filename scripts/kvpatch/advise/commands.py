"""The `advise` command: its arguments, and what it starts."""

import argparse
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kvpatch.advise import description, launch, overlays
from kvpatch.advise.job import Job, Model
from kvpatch.advise.wording import lines as lines
from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.report import Report, about, command_for, title
from kvpatch.target import find_target
from kvpatch.traffic import options

MAX_REQUESTS = 2000
_PREFIXES = " kmgt"


def _bytes(text: str) -> int:
    """As `vllm serve` reads sizes: 40G is 40 GiB, and 40g is 40 GB."""
    match = re.fullmatch(
        r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?b)?|b)?", text.strip(), re.I
    )
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"`{text}` is not a size such as 40GiB")
    prefix, suffix = match[2] or " ", (match[3] or "").lower()
    base = 1024 if suffix == "ib" or (not suffix and prefix.isupper()) else 1000
    return max(int(float(match[1]) * base ** _PREFIXES.index(prefix.lower())), 1)


def _tokens(text: str) -> int:
    """vLLM's log groups the digits with commas."""
    digits = text.replace(",", "") if re.fullmatch(r"\d+(,\d{3})+", text) else text
    return options.whole_number(1, 1 << 40)(digits)


def _units(text: str) -> list[int]:
    return [options.whole_number(1)(unit) for unit in text.split(",")]


def add_arguments(command: argparse.ArgumentParser) -> None:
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
        "holds it; MODEL then gives only the tokenizer",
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
    add(
        "--fresh-pool",
        action="store_true",
        help="start as a new server does, and not with a pool that has filled",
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
    add(
        "--python",
        metavar="EXE",
        help="the interpreter that vLLM is installed for (default: this one)",
    )
    add = command.add_argument_group("traffic").add_argument
    add(
        "--trace",
        metavar="FILE",
        help="vLLM's request log; or JSON: OpenAI's or Anthropic's requests, LiteLLM's "
        "log, ShareGPT, token ids, Mooncake's format or sessions; may be compressed "
        "(default: built-in traffic)",
    )
    options.add_flags(add, MAX_REQUESTS)


@contextmanager
def named_model(name: str | None, flags: list[str], device: str) -> Iterator[Model]:
    """vLLM takes a folder, so a lone config gets one of its own."""
    if name and os.path.isfile(name):
        parent = str(Path(name).absolute().parent)
        if Path(name).name == "config.json":
            yield Model(parent, flags, device)
            return
        with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder:
            shutil.copyfile(name, Path(folder, "config.json"))
            yield Model(folder, flags, device, tokenizer=parent)
        return
    is_path = name and (name.startswith((".", "/", "~")) or name.endswith(".json"))
    if name and is_path and not os.path.isdir(name):
        raise KvpatchError(Exit.USAGE, f"{name}: there is no such folder or config")
    yield Model(name, flags, device)


def advise(args: argparse.Namespace) -> Report:
    if not (args.model or args.layout):
        raise KvpatchError(Exit.USAGE, "give a MODEL, or a --layout")
    if args.trace and not os.path.isfile(args.trace):
        problem = "there is no such file"
        if os.path.exists(args.trace):
            problem = "give a file, not a folder or a pipe: a trace is read twice"
        raise KvpatchError(Exit.USAGE, f"--trace {args.trace}: {problem}")
    described = description.load(args.layout) if args.layout else None
    with named_model(args.model, args.serve_flags, args.device) as model:
        target = find_target(args.vllm, args.python)
        pin, stock, patched = overlays.stock_and_patched(target, args.pin)
        note(f"loading vLLM twice, stock and patched, with {target.python}")
        job = Job(
            str(target.root),
            replace(model, description=described),
            stock,
            patched,
            memory=args.kv_cache_memory,
            tokens=args.kv_cache_tokens,
            fresh_pool=args.fresh_pool,
            units=args.units,
            trace=args.trace,
            trace_options=options.from_flags(args),
        )
        try:
            found, code = launch.call(target.python, "advise.study.advise", job), Exit.OK
        except launch._Interrupted as interruption:
            message = "interrupted: these are the rows that had ended"
            note(message)
            code = Exit.INTERRUPTED
            found = interruption.so_far | {"error": message, "exit_code": code}
    fields = about(target) | {"pin": pin.version, "model": args.model} | found
    same_vllm = argparse.Namespace(path=args.vllm, python=args.python, pin=args.pin)
    apply = command_for(same_vllm, "apply") if patched else None
    return Report([title(target), *lines(found, apply)], fields, code)
