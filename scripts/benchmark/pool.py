"""The pool that each variant needs to hit as much as stock does at its best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt

from benchmark import hits
from benchmark.report import Table, grid
from benchmark.sides import NO_UNIT, PATCHED, STOCK, Side, Sides
from kvpatch.sim import Layout
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.replay import roomy_pool

SHARE = 0.99
"""Of stock's hits in a pool that evicts nothing."""
PRECISION = 0.02


@dataclass(frozen=True)
class Row:
    workload: str
    layout: str
    blocks: dict[str, int | None]
    """None if no pool is enough."""


def least_enough(low: int, high: int, is_enough: Callable[[int], bool]) -> int | None:
    """Bisect `[low, high]` by ratio, to within PRECISION."""
    short, enough = low - 1, high
    while enough - short > max(short * PRECISION, 1):
        middle = max(isqrt(short * enough), short + 1)
        if is_enough(middle):
            enough = middle
        else:
            short = middle
    return enough if enough < high or is_enough(high) else None


def measure(
    sides: Sides, layouts: dict[str, Layout], workloads: Sequence[Workload]
) -> Iterator[Row]:
    for workload in workloads:
        for name, layout in layouts.items():
            yield Row(workload.name, name, _needed(sides, layout, workload))


def _needed(sides: Sides, layout: Layout, workload: Workload) -> dict[str, int | None]:
    layout = hits.fitted(layout, workload)
    smallest = hits.smallest_pool(sides, layout)
    roomy = roomy_pool(workload, layout, smallest)
    variants = sides.variants(layout)

    def total(side: Side, settings: Layout, blocks: int) -> int:
        pool = replace(settings, num_blocks=blocks)
        return sum(side.call("driver.replay", workload, [pool])[0])

    def reaches_goal(side: Side, settings: Layout, blocks: int) -> bool:
        return total(side, settings, blocks) >= goal

    goal = SHARE * total(*variants[STOCK], roomy)
    names = STOCK, NO_UNIT, PATCHED
    needed = {
        variant: least_enough(smallest, roomy, partial(reaches_goal, *variant))
        for variant in {variants[name] for name in names}
    }
    return {name: needed[variants[name]] for name in names}


def table(rows: Sequence[Row]) -> Table:
    return grid(
        "pool",
        f"The pool needed for {SHARE:.0%} of stock's best hits, as a multiple of "
        f"stock's ({NO_UNIT} / {PATCHED}):",
        {(row.layout, row.workload): _cell(row) for row in rows},
    )


def _cell(row: Row) -> str:
    stock = row.blocks[STOCK]
    return " / ".join(
        f"{blocks / stock:.2f}" if blocks and stock else "never"
        for blocks in (row.blocks[NO_UNIT], row.blocks[PATCHED])
    )
