"""Warm time to first token through `vllm serve`, on the real CPU engine."""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmark.report import Table
from benchmark.sides import NO_UNIT, PATCHED, STOCK, STOCK_UNIT, VARIANTS
from rig import models
from rig.engine import Reply
from rig.server import Server

UNIT = 64
CONVERSATIONS = 4
TURNS = 3
# The least and the most tokens.
SYSTEM_PROMPT = (900, 1400)
MESSAGE = (20, 80)
REPLY = (60, 240)
COLD = "first request"

# Wide enough that prefill, and not a step's fixed cost, takes most of the time.
_WIDE = {"hidden_size": 512, "intermediate_size": 2048, "initializer_range": 0.02}
MODELS: dict[str, tuple[int, dict[str, Any]]] = {
    # Three Mamba groups beside full attention, in Qwen3.5's pages.
    "nemotronh": (832, _WIDE | {"hybrid_override_pattern": "M-M-M-*-"}),
    "gemma3": (128, _WIDE),
}
"""Name -> the page, and what differs from the tests' model."""


@dataclass(frozen=True)
class Row:
    """Means over the conversations, each at its fastest repeat."""

    model: str
    request: str
    computed_tokens: dict[str, float]
    seconds: dict[str, float]


def conversation(
    engine: Server, seed: int, salt: str
) -> Iterator[tuple[str, list[int], Reply]]:
    """Yield each request's name, prompt and reply. Salts share no prefix."""
    rng = random.Random(seed)

    def text(lengths: tuple[int, int]) -> list[int]:
        return rng.choices(range(3, models.VOCABULARY), k=rng.randint(*lengths))

    def send(name: str, prompt: list[int], tokens: int = 1) -> Any:
        return name, prompt, engine.generate([prompt], tokens, salt=salt)[0]

    system = text(SYSTEM_PROMPT)
    first = system + text(MESSAGE)
    prompt = first
    for name in (COLD, *["chat"] * TURNS):
        yield (turn := send(name, prompt, rng.randint(*REPLY)))
        prompt = prompt + turn[2].tokens + text(MESSAGE)
    yield send("resend", first)
    yield send("chat-rewritten", first + text(REPLY) + text(MESSAGE))
    yield send("fan-out", system + text(MESSAGE))


def measure(stock: Path, patched: Path, kernels: Path, repeats: int) -> Iterator[Row]:
    unit: dict[str, Any] = {"prefix_match_unit": UNIT}
    for name, (page, changes) in MODELS.items():
        variants = {
            STOCK: (stock, {}),
            STOCK_UNIT: (stock, unit),
            NO_UNIT: (patched, {}),
            PATCHED: (patched, unit),
        }
        if "sliding_window" in models.MODELS[name]:
            del variants[STOCK_UNIT]  # Stock refuses it.
        model = models.build(name, **changes)
        with ExitStack() as stack:
            engines = {
                variant: stack.enter_context(
                    Server(tree, kernels, model, block_size=page, **options)
                )
                for variant, (tree, options) in variants.items()
            }
            yield from _rows(f"{name}, page {page}", engines, repeats)


def _rows(model: str, engines: dict[str, Server], repeats: int) -> list[Row]:
    for engine in engines.values():
        engine.cold(range(3, 200), 2)  # The first steps are slow.
    # Request -> variant -> (conversation, turn) -> the least (seconds, tokens).
    best: dict[str, dict[str, dict[tuple[int, int], tuple[float, int]]]] = {}
    for repeat, seed in itertools.product(range(repeats), range(CONVERSATIONS)):
        # The engines take turns at each request, so they see the same machine.
        talks = [conversation(e, seed, f"{repeat} {seed}") for e in engines.values()]
        for number, turn in enumerate(zip(*talks, strict=True)):
            for variant, (request, prompt, reply) in zip(engines, turn, strict=True):
                times = best.setdefault(request, {}).setdefault(variant, {})
                found = reply.seconds, len(prompt) - reply.cached_tokens
                times[seed, number] = min(times.get((seed, number), found), found)
    return [
        Row(
            model,
            request,
            {v: fmean(n for _, n in times.values()) for v, times in variants.items()},
            {v: fmean(s for s, _ in times.values()) for v, times in variants.items()},
        )
        for request, variants in best.items()
    ]


def tables(rows: Sequence[Row]) -> Iterator[Table]:
    yield Table(
        "ttft",
        "Time to first token, with the tokens computed in brackets. "
        "Patched is a multiple of stock:",
        ("model", "request", *VARIANTS),
        [(row.model, row.request, *(_cell(row, v) for v in VARIANTS)) for row in rows],
    )


def _cell(row: Row, variant: str) -> str:
    if variant not in row.seconds:
        return "refused"
    seconds = row.seconds[variant]
    ratio = seconds / row.seconds[STOCK]
    time = f"{seconds * 1e3:,.0f} ms" if variant == STOCK else f"{ratio:.2f}"
    return f"{time} ({row.computed_tokens[variant]:,.0f})"
