"""Hits against the limit, for each workload, layout and pool size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark import replays
from benchmark.sides import NO_UNIT, PATCHED, STOCK, Sides
from kvpatch.advise.description import MAX_BLOCKS
from kvpatch.sim import Layout
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.replay import roomy_pool


@dataclass(frozen=True)
class Row:
    """Token counts are totals over the warm requests: those that could hit."""

    workload: str
    layout: str
    blocks: int
    requests: int
    prompt_tokens: int
    limit_tokens: int
    hit_tokens: dict[str, int]
    stock_has_unit: bool = False

    def excess(self, variant: str) -> float:
        """Tokens recomputed beyond the limit, per request."""
        return (self.limit_tokens - self.hit_tokens[variant]) / max(self.requests, 1)

    def prefill_ratio(self, variant: str) -> float:
        """Prefill as a multiple of the least possible."""
        least = self.prompt_tokens - self.limit_tokens
        return (self.prompt_tokens - self.hit_tokens[variant]) / least if least else 1

    def loss(self, variant: str) -> float:
        """How much less than stock `variant` hits, as a share of the limit."""
        if variant == NO_UNIT and self.stock_has_unit:
            return 0  # That would measure the unit, and not the patches.
        lost = self.hit_tokens[STOCK] - self.hit_tokens[variant]
        return lost / max(self.limit_tokens, 1)

    @property
    def below_stock(self) -> bool:
        return max(self.loss(NO_UNIT), self.loss(PATCHED)) > 0


def pool_sizes(smallest: int, roomy: int, count: int) -> list[int]:
    """`count` sizes in equal ratios. One alone is the roomy pool."""
    steps = (step / max(count - 1, 1) for step in range(count))
    return sorted({round(roomy * (smallest / roomy) ** step) for step in steps})


def fitted(layout: Layout, workload: Workload) -> Layout:
    return replace(layout, max_model_len=workload.longest + layout.spec_tokens + 2)


def smallest_pool(sides: Sides, layout: Layout) -> int:
    """The least that starts, and a block a group: stock can stall without those."""
    both = (sides.stock, replace(layout, unit=None)), (sides.patched, layout)
    least = max(side.call("driver.smallest_pool", own) for side, own in both)
    return least + len(layout.groups)


@dataclass(frozen=True)
class Sweep:
    workload: Workload
    name: str
    layout: Layout
    pools: int | Sequence[int]
    """How many pool sizes, or the sizes."""
    full_pool: bool = False


def measure(
    sides: Sides, sweeps: Sequence[Sweep], cache: Path | None
) -> Iterator[list[Row]]:
    """Yield each sweep's rows. Stock's hits are kept in `cache`."""
    # All is planned before anything is queued, so a bad input stops the run at once.
    plans = [_plan(sides, sweep) for sweep in sweeps]
    pending = [
        replays.start(sides, sweep.workload, plan, cache, sweep.full_pool)
        for sweep, plan in zip(sweeps, plans, strict=True)
    ]
    for sweep, plan, wait in zip(sweeps, plans, pending, strict=True):
        pools: dict[int, dict[str, list[int]]] = {}
        for (blocks, variant), replay in wait().items():
            pools.setdefault(blocks, {})[variant] = replay.hits
        has_unit = bool(plan[min(pools), STOCK][1].unit)
        yield [_row(sweep, blocks, hits, has_unit) for blocks, hits in pools.items()]


def _plan(sides: Sides, sweep: Sweep) -> replays.Plan:
    layout = fitted(sweep.layout, sweep.workload)
    smallest = smallest_pool(sides, layout)
    if isinstance(sweep.pools, int):
        roomy = min(roomy_pool(sweep.workload, layout, smallest), MAX_BLOCKS)
        pools = pool_sizes(smallest, roomy, sweep.pools)
    else:
        pools = sorted(sweep.pools)
    if pools[0] < smallest:
        raise BadInput(
            f"--blocks {pools[0]}",
            f"{sweep.workload.name} on {sweep.name} needs {smallest} or more",
        )
    return {
        (blocks, variant): (side, replace(settings, num_blocks=blocks))
        for variant, (side, settings) in sides.variants(layout).items()
        for blocks in pools
    }


def _row(
    sweep: Sweep, blocks: int, hits: dict[str, list[int]], stock_has_unit: bool
) -> Row:
    workload = sweep.workload
    warm = [call for call, n in zip(workload.calls, workload.limits, strict=True) if n]
    return Row(
        workload.name,
        sweep.name,
        blocks,
        len(warm),
        sum(call.length for call in warm),
        sum(workload.limits),
        {variant: sum(found) for variant, found in hits.items()},
        stock_has_unit,
    )
