"""Costs that could grow with uptime: an aged server, a long wait, the collector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmark.report import Table
from benchmark.sides import NO_UNIT, PATCHED, STOCK, Sides
from kvpatch.sim import Layout

YOUNG, AGED = 500, 20_000
"""Requests served."""
WAITING_TOKENS = 262_144
CACHED_BLOCKS = 60_000


@dataclass(frozen=True)
class Row:
    layout: str
    variant: str
    aged_requests: int
    young_seconds: float
    aged_seconds: float
    """For one request."""
    waiting_step_seconds: float
    objects: int
    """What a full pool adds to those that the collector walks."""
    objects_after_reset: int
    collection_seconds: float


def measure(
    sides: Sides,
    layouts: dict[str, Layout],
    aged: int = AGED,
    waiting_tokens: int = WAITING_TOKENS,
    cached_blocks: int = CACHED_BLOCKS,
) -> Iterator[Row]:
    for name, layout in layouts.items():
        plain = replace(layout, unit=None)
        variants = {STOCK: (sides.stock, plain), NO_UNIT: (sides.patched, plain)}
        if layout.unit:
            variants[PATCHED] = sides.patched, layout
        for variant, (side, setting) in variants.items():
            young, old = side.call("aging.requests", setting, min(YOUNG, aged), aged)
            step = side.call("aging.waiting_step", setting, waiting_tokens)
            collector = side.call("aging.collector", setting, cached_blocks)
            yield Row(name, variant, aged, young, old, step, *collector)


def table(rows: Sequence[Row]) -> Table:
    stock = {r.layout: r.waiting_step_seconds for r in rows if r.variant == STOCK}
    aged = rows[0].aged_requests
    return Table(
        "uptime",
        f"Milliseconds for a request after {min(YOUNG, aged):,} others and after "
        f"{aged:,}, for a step while a long request waits, and for a full garbage "
        "collection, with the objects that it walks:",
        (
            *("layout", "variant", "young", "aged", "aged / young"),
            *(
                "waiting step",
                "against stock",
                "collection",
                "objects",
                "after a reset",
            ),
        ),
        [
            (
                *(row.layout, row.variant),
                *(f"{row.young_seconds * 1e3:.2f}", f"{row.aged_seconds * 1e3:.2f}"),
                f"{row.aged_seconds / row.young_seconds:.2f}",
                f"{row.waiting_step_seconds * 1e3:.2f}",
                f"{row.waiting_step_seconds / stock[row.layout]:.2f}",
                f"{row.collection_seconds * 1e3:.1f}",
                *(f"{row.objects:,}", f"{row.objects_after_reset:,}"),
            )
            for row in rows
        ],
    )
