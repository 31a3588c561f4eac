"""The `advise` command: from its arguments to a job, and from the findings to text."""

import os
import re
import shutil
import tempfile
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvpatch import interpreter
from kvpatch.advise import description, overlays, start_up, wording
from kvpatch.advise.job import Job, Model
from kvpatch.command import PIN_FROM_VERSION, TARGET, Command, separated, whole_number
from kvpatch.errors import Exit, UsageError, note
from kvpatch.report import Report, command_for
from kvpatch.target import find_target
from kvpatch.traffic import log_lines, options
from kvpatch.traffic.files import BadInput, numbered_lines

FROM_THE_MODEL = "model"
"""The --layout that sets aside the one in a trace."""
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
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
    return whole_number(1, 1 << 40)(digits)


def declare(parser: Command) -> None:
    command = parser.add("advise", advise)
    command.pin(PIN_FROM_VERSION)
    command.usage = "%(prog)s [MODEL] [options] [-- flags of vllm serve]"
    command.set_defaults(serve_flags=[])
    add = command.value
    text = "a folder, a config.json or a name on the hub; no weights are read"
    add("model", "MODEL", text, nargs="?")
    add(
        "--layout",
        "LINE|LOG",
        "the `KV cache layout:` line that a patched server logs, or a file that "
        "holds it; MODEL then gives only the tokenizer. `model` builds it from MODEL "
        "(default: the line in --trace, if that has one, and else `model`)",
    )
    text = "whose attention backends to assume: an H100's or a CPU's"
    add("--device", "gpu|cpu", text, choices=("gpu", "cpu"), default="gpu")
    pool = command.add_mutually_exclusive_group().add_argument
    text = "the pool on a GPU, as 40GiB: the log's `Available KV cache memory`"
    pool("--kv-cache-memory", type=_bytes, metavar="SIZE", help=text)
    text = "the pool in tokens: the log's `GPU KV cache size`"
    pool("--kv-cache-tokens", type=_tokens, metavar="N", help=text)
    command.flag("--fresh-pool", "start as a new server does, not with a full pool")
    text = "the units to try (default: from 16 up, those that divide every block)"
    add("--units", "N,N", text, separated(whole_number(1)))
    add("--vllm", "PATH", TARGET, Path)
    command.python()
    add(
        "--trace",
        "FILE",
        "vLLM's request log; or JSON: OpenAI's or Anthropic's requests, LiteLLM's "
        "log, ShareGPT, token ids, Mooncake's format or sessions; may be compressed "
        "(default: built-in traffic)",
    )
    options.add_flags(command)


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
            yield Model(folder, ["--tokenizer", parent, *flags], device)
        return
    is_path = name and (name.startswith((".", "/", "~")) or name.endswith(".json"))
    if name and is_path and not os.path.isdir(name):
        raise UsageError(f"{name}: there is no such folder or config")
    yield Model(name, flags, device)


def answers(python: str, function: str, job: Job) -> Iterator[Any]:
    """Run a generator that builds the job's model, in vLLM's interpreter."""
    device = "cpu" if job.model.device == "cpu" else "cuda"
    environment = os.environ | _ENVIRONMENT | {"VLLM_TARGET_DEVICE": device}
    return interpreter.answers(python, function, job, environment=environment)


def advise(args: Namespace) -> Report:
    """Predict what the series and each unit gain on your model and traffic.

    Replays the traffic through vLLM's real scheduler, stock and patched, with no GPU or
    weights, and changes nothing. Ends with the best row, and its trade.
    """
    with named_model(args.model, args.serve_flags, args.device) as model:
        job = Job(
            "",
            model,
            memory=args.kv_cache_memory,
            tokens=args.kv_cache_tokens,
            fresh_pool=args.fresh_pool,
            units=args.units,
            trace=args.trace,
            trace_options=options.from_flags(args),
        )
        job = _with_layout(job, args.layout)
        target = find_target(args.vllm, args.python)
        pin, stock, patched = overlays.stock_and_patched(target, args.pin)
        job = replace(
            job, root=str(target.root), overlays={False: stock, True: patched}
        )
        note(f"loading vLLM twice, stock and patched, with {target.python}")
        found = _last(answers(target.python, "kvpatch.advise.study:advise", job))
    fields = target.fields() | {"pin": pin.version, "model": args.model} | found
    same_vllm = Namespace(path=args.vllm, python=args.python, pin=args.pin)
    apply = command_for(same_vllm, "apply") if patched else None
    lines = [target.title(), *wording.lines(found, apply)]
    return Report(lines, fields, found.get("exit_code", Exit.OK))


def _with_layout(job: Job, layout: str | None) -> Job:
    """Take from the trace what the options leave open, if it is a server's log."""
    model, notes = job.model, []
    logged = start_up.StartUp()
    if job.trace and log_lines.is_log(Path(job.trace)):
        logged = start_up.read(numbered_lines(Path(job.trace)))
    described = None
    if logged.layout and layout in (None, job.trace):
        try:
            described = description.of_start_up(str(job.trace), logged)
            notes.append(
                f"The layout and its settings are those of line {logged.layout[0]} of "
                f"the log. `--layout {FROM_THE_MODEL}` builds them from MODEL instead."
            )
        except BadInput as problem:
            if layout or not model.name:
                raise
            notes.append(f"The layout is built from the model. {problem}.")
    elif layout not in (None, FROM_THE_MODEL):
        described = description.load(str(layout))
    if not (described or model.name):
        message = "give a MODEL, a --layout, or a --trace that a patched server logged"
        raise UsageError(message)
    # The pool's tokens are counted for this length. A later flag overrides it.
    flags, length = model.flags, logged.settings.get("max_model_len")
    if length and not (described and "max_model_len" in described.given):
        flags = ["--max-model-len", str(length), *flags]
    return replace(
        job,
        model=replace(model, flags=flags, description=described),
        logged_tokens=logged.pool_tokens,
        logged_by_patched=bool(logged.layout),
        notes=tuple(notes),
    )


def _last(findings: Any) -> dict[str, Any]:
    """Return the whole findings or, after Ctrl-C, the rows that had ended."""
    found: dict[str, Any] = {}
    try:
        with closing(findings):
            for so_far in findings:
                found = so_far
    except KeyboardInterrupt:
        if not found:
            raise
        message = "interrupted: these are the rows that had ended"
        note(message)
        found |= {"error": message, "exit_code": Exit.INTERRUPTED}
    return found
