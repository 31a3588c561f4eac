"""Searches seeded traffic for a case in which the series prefills more than stock."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark import hits, offload, shapes
from benchmark.report import Table
from benchmark.sides import Sides
from kvpatch.sim import Stalled

_SHARE = 0.05
"""The policy may hold this much of the pool, so stock also runs without it."""
_TOLERANCE, _WORST, _OVER, _MEAN = 1.02, 1.10, 0.02, 0.96


@dataclass(frozen=True)
class _Row:
    seed: int
    traffic: str
    blocks: int
    tier_blocks: int
    unit: int | None
    in_flight: int
    ratio: float
    """Prefill, over the worse of stock's in this room and in 95% of it."""


def _measure(
    sides: Sides, seeds: Iterable[int], has_tier: bool, cache: Path | None
) -> Iterator[_Row]:
    """With `has_tier`, the seed's pool becomes a CPU tier, behind a quarter of it."""
    pending = []
    for seed in seeds:
        trial = shapes.trial(seed)
        least = round(hits.smallest_pool(sides, trial.layout) / (1 - _SHARE))
        room = max(trial.layout.num_blocks, least)
        blocks, tier = (max(room // 4, least), room) if has_tier else (room, 0)
        waits = [
            offload._start(
                side,
                trial.workload,
                replace(trial.layout, unit=unit, num_blocks=round(blocks * part)),
                round(tier * part),
                folder,
                trial.in_flight,
            )
            for side, unit, part, folder in (
                (sides.patched, trial.layout.unit, 1, None),
                (sides.stock, None, 1, cache),
                (sides.stock, None, 1 - _SHARE, cache),
            )
        ]
        pending.append((seed, trial, blocks, tier, waits))
    for seed, trial, blocks, tier, waits in pending:
        patched, stock = waits[0]().score.prefill_tokens, []
        for wait in waits[1:]:
            with suppress(Stalled):  # Stock's parked loads can fill a small pool.
                stock.append(wait().score.prefill_tokens)
        if stock:
            name, unit = trial.workload.name, trial.layout.unit
            ratio = patched / max(stock)
            yield _Row(seed, name, blocks, tier, unit, trial.in_flight, ratio)


def _loses(rows: Sequence[_Row]) -> bool:
    ratios = [row.ratio for row in rows]
    return (
        max(ratios) > _WORST
        or sum(ratio > _TOLERANCE for ratio in ratios) > _OVER * len(ratios)
        or statistics.geometric_mean(ratios) > _MEAN
    )


def _table(rows: Sequence[_Row]) -> Table:
    mean = statistics.geometric_mean(row.ratio for row in rows)
    over = sum(row.ratio > _TOLERANCE for row in rows)
    room = "tier" if rows[0].tier_blocks else "pool"
    return Table(
        f"search-{room}",
        f"Prefill over the worse of stock's in the same {room} and in 95% of it. Over "
        f"{len(rows)} seeds the geometric mean is {mean:.3f}, and {over} pass "
        f"{_TOLERANCE}. The worst:",
        ("seed", "traffic", "blocks", "unit", "in flight", "against stock"),
        [
            (
                *(str(row.seed), row.traffic, f"{row.tier_blocks or row.blocks:,}"),
                *(str(row.unit or ""), str(row.in_flight), f"{row.ratio:.3f}"),
            )
            for row in sorted(rows, key=lambda row: -row.ratio)[:3]
        ],
    )
