"""Searches seeded traffic for a case in which the series prefills more than stock."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmark import replays, shapes
from benchmark.replays import Job, Outcome
from benchmark.report import Table
from benchmark.sides import Sides
from kvpatch.sim import Stalled

_SHARE = 0.05
"""The policy may always hold this much of the pool, so stock also runs without it."""
_TOLERANCE, _WORST, _OVER, _MEAN = 1.02, 1.10, 0.05, 0.96

_Wait = Callable[[], Outcome]


@dataclass(frozen=True)
class Row:
    seed: int
    traffic: str
    blocks: int
    tier_blocks: int
    unit: int | None
    in_flight: int
    ratio: float
    """Prefill, over that of stock's better setting."""


def measure(
    sides: Sides, seeds: Iterable[int], has_tier: bool, cache: Path | None
) -> Iterator[Row]:
    jobs = {seed: _job(sides, shapes.trial(seed), has_tier) for seed in seeds}
    baselines = {seed: _baselines(sides, job) for seed, job in jobs.items()}
    ours = {seed: replays.start(sides.patched, job, None) for seed, job in jobs.items()}
    on_stock = partial(replays.start, sides.stock, folder=cache)
    theirs = {seed: [[*map(on_stock, x)] for x in baselines[seed]] for seed in jobs}
    for seed, job in jobs.items():
        tokens = ours[seed]().score.prefill_tokens
        if bars := list(filter(None, map(_worse, theirs[seed]))):
            yield Row(
                seed,
                job.workload.name,
                job.layout.num_blocks,
                job.tier_blocks,
                job.layout.unit,
                job.in_flight,
                tokens / min(bars),
            )


def _job(sides: Sides, trial: Job, has_tier: bool) -> Job:
    """With `has_tier`, the seed's pool becomes a CPU tier, behind a quarter of it."""
    least = round(sides.smallest_pool(trial.layout) / (1 - _SHARE))
    room = max(trial.layout.num_blocks, least)
    blocks, tier = (max(room // 4, least), room) if has_tier else (room, 0)
    return trial.resized(blocks, tier)


def _baselines(sides: Sides, job: Job) -> list[tuple[Job, Job]]:
    """Each of stock's settings, in the same room and without the share."""

    smaller = [
        round(n * (1 - _SHARE)) for n in (job.layout.num_blocks, job.tier_blocks)
    ]
    variants = sides.variants(job.layout).values()
    jobs = [replace(job, layout=own) for side, own in variants if side is sides.stock]
    return [(job, job.resized(*smaller)) for job in jobs]


def _worse(waits: Iterable[_Wait]) -> int:
    """The most prefill among these runs of stock's, or 0 if they all stall."""
    tokens = [0]
    for wait in waits:
        with suppress(Stalled):  # Stock's parked loads can fill a small pool.
            tokens.append(wait().score.prefill_tokens)
    return max(tokens)


def loses(rows: Sequence[Row]) -> bool:
    ratios = [row.ratio for row in rows]
    return (
        max(ratios) > _WORST
        or sum(ratio > _TOLERANCE for ratio in ratios) > _OVER * len(ratios)
        or statistics.geometric_mean(ratios) > _MEAN
    )


def tables(rows: Sequence[Row]) -> Iterator[Table]:
    mean = statistics.geometric_mean(row.ratio for row in rows)
    over = sum(row.ratio > _TOLERANCE for row in rows)
    room = "tier" if rows[0].tier_blocks else "pool"
    yield Table(
        f"search-{room}",
        f"Prefill in the {room} over stock's. Over {len(rows)} seeds the geometric "
        f"mean is {mean:.3f}, and {over} pass {_TOLERANCE}. The worst:",
        ("seed", "traffic", "blocks", "unit", "in flight", "against stock"),
        [
            (
                *(str(row.seed), row.traffic, f"{row.tier_blocks or row.blocks:,}"),
                *(str(row.unit or ""), str(row.in_flight), f"{row.ratio:.3f}"),
            )
            for row in sorted(rows, key=lambda row: -row.ratio)[:3]
        ],
    )
