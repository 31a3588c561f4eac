"""The `verify` command and its report."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.report import Report, columns
from kvpatch.verify.judge import REPLAYS, Judgement, Verdict, judge
from kvpatch.verify.script import (
    PASSAGE,
    Reply,
    Script,
    Tokens,
    lengths_for,
    room_needed,
)

if TYPE_CHECKING:
    from kvpatch.verify.client import Client

_CODES = {
    Verdict.RIGHT: Exit.OK,
    Verdict.WRONG: Exit.DIFFERS,
    Verdict.CANT_TELL: Exit.UNKNOWN,
}
_WORDS = (
    "river stone garden window market winter letter doctor engine forest bridge "
    "coffee island mirror pencil summer ticket valley yellow animal bottle castle "
    "dinner family guitar harbor jacket kitchen ladder morning number orange paper "
    "queen rabbit silver table uncle village water apple bread cloud dream earth "
    "field glass horse iron judge knife light music night ocean piano road salt "
    "train voice wheel young black green heavy quick small sweet build carry drink"
)
_WITHOUT_TOKENIZER = list(range(256, 512))


def _positive(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise ArgumentTypeError("give a number above 0, and up to a million")
    return float(text)


def add_arguments(command: ArgumentParser) -> None:
    def count(text: str) -> int:
        return math.ceil(_positive(text))

    add = command.add_argument
    add("url", metavar="URL", help="one vLLM server, such as http://localhost:8000")
    add("--model", help="the served model to ask (default: the first)")
    for option, default, text in [
        ("--length", 1024, "how long the prompts are, about (default: %(default)s)"),
        ("--block-size", None, "the server's largest block (default: from /metrics)"),
        ("--unit", None, "its --prefix-match-unit (default: from /metrics)"),
    ]:
        add(option, type=count, default=default, metavar="TOKENS", help=text)
    add("--seed", type=int, default=0, help="for the prompts (default: %(default)s)")
    add(
        "--timeout",
        type=_positive,
        default=120,
        metavar="SECONDS",
        help="for each request (default: %(default)s)",
    )
    add("--dry-run", action="store_true", help="only say how many tokens it would send")


def verify(args: Namespace) -> Report:
    from kvpatch.verify.client import Client  # Only this command needs `requests`.

    client = Client(args.url, args.model, args.timeout)
    block, unit = _sizes(args, client)
    lengths = _lengths(args.length, block, unit, client.max_length)
    usual, most = _cost(lengths, block, unit)
    title = f"{client.model} at {client.name}: blocks of {block}, unit {unit}"
    cost = f"{usual:,} prompt tokens, and at most {most:,} if a reply is suspect"
    fields = {
        "url": client.name,
        "model": client.model,
        "block_size": block,
        "unit": unit,
        "seed": args.seed,
        "prompt_tokens": usual,
        "max_prompt_tokens": most,
    }
    if args.dry_run:
        return Report([title, f"It would send {cost}."], fields)
    note(f"sending {cost}")
    words = sorted(set(client.tokenize(_WORDS))) or _WITHOUT_TOKENIZER
    found = judge(Script(client.complete, words, block, unit, args.seed), lengths)
    return Report(
        [title, *_lines(found, block)], fields | _fields(found), _CODES[found.verdict]
    )


def _sizes(args: Namespace, client: "Client") -> tuple[int, int]:
    stated = {k: int(v) for k, v in client.cache_config().items() if v.isdecimal()}
    names = ("block_size", "effective_attention_block_size", "mamba_block_size")
    # A Mamba layer that caches nothing has one block for the whole context.
    blocks = [stated[n] for n in names if 0 < stated.get(n, 0) < client.max_length]
    block = args.block_size or max(blocks, default=0)
    if not block:
        raise KvpatchError(
            Exit.USAGE,
            f"{client.name}/metrics doesn't give the block size: give --block-size, "
            "and --unit if the server has one",
        )
    return block, min(args.unit or stated.get("prefix_match_unit") or block, block)


def _lengths(wanted: int, block: int, unit: int, max_length: float) -> list[int]:
    for at_least in range(wanted, 0, -block):
        lengths = lengths_for(block, unit, at_least)
        if (needed := room_needed(block, lengths[-1])) <= max_length:
            return lengths
    raise KvpatchError(
        Exit.USAGE,
        f"blocks of {block} take requests of {needed} tokens, and the server allows "
        f"{max_length}: serve with a larger --max-model-len",
    )


def _cost(lengths: Sequence[int], block: int, unit: int) -> tuple[int, int]:
    """Count the prompt tokens by playing the script to no server."""
    sent: list[int] = []

    def count(prompts: Sequence[Tokens], steps: int, salt: str) -> list[Reply]:
        sent.extend(map(len, prompts))
        return [Reply([0] * steps, [{"": 0.0}] * steps) for _ in prompts]

    script = Script(count, _WITHOUT_TOKENIZER, block, unit, seed=0)
    script.calibrate(lengths)
    scenes = []
    for length in lengths:
        before = sum(sent)
        list(script.scene(length))
        scenes.append(sum(sent) - before)
    return sum(sent), sum(sent) + REPLAYS * max(scenes)


def _lines(found: Judgement, block: int) -> list[str]:
    kinds = defaultdict(list)
    for comparison in found.comparisons:
        kinds[comparison.kind].append(comparison)
    head = ("", "sent", "hit", "inside a block", "cached", "distance", "first token")
    rows: list[Sequence[str]] = [head]
    for kind, its in kinds.items():
        known = [c for c in its if c.warm.hit is not None]
        hits = [c.warm.hit for c in known if c.warm.hit]
        share = sum(hits) / max(1, sum(c.prompt_tokens for c in known))
        counts = (
            f"{len(hits)} of {len(known)}",
            sum(hit % block > 0 for hit in hits),
            f"{share:.0%}",
        )
        warm = median(c.warm.seconds for c in its)
        cold = median(c.cold.seconds for c in its)
        worst = max(c.distance for c in its)
        rows.append(
            (
                kind,
                str(len(its)),
                *(str(count) if known else "?" for count in counts),
                f"{worst:.2g}" + " !" * (worst > found.limit),
                f"{warm * 1000:.0f} ms, cold {cold * 1000:.0f} ms",
            )
        )
    return [
        f"{found.verdict.value.capitalize()}: {found.reason}.",
        "",
        *columns(rows),
        "",
        (
            f"Cold runs differ by up to {found.noise:.2g}, so the limit is "
            f"{found.limit:.2g}. {PASSAGE} wrong tokens make {found.signal:.2g}."
        ),
    ]


def _fields(found: Judgement) -> dict[str, Any]:
    return {
        "verdict": found.verdict.value,
        "reason": found.reason,
        "noise": found.noise,
        "limit": found.limit,
        "signal": found.signal,
        "requests": [
            {
                "kind": c.kind,
                "first_prompt_tokens": c.length,
                "prompt_tokens": c.prompt_tokens,
                "cached_tokens": c.warm.hit,
                "distance": c.distance,
                "seconds": c.warm.seconds,
                "cold_seconds": c.cold.seconds,
            }
            for c in found.comparisons
        ],
    }
