"""The tables of the `hits` part."""

from collections.abc import Sequence

from benchmark.hits import Row
from benchmark.report import Table
from benchmark.sides import DENSE, NO_UNIT, PATCHED, STOCK

VARIANTS = (STOCK, DENSE, NO_UNIT, PATCHED)
_EXCESS = "Tokens recomputed beyond the limit, per request"

Sweeps = Sequence[Sequence[Row]]


def tables(sweeps: Sweeps, every_pool: bool) -> list[Table]:
    traces = [row for rows in sweeps for row in rows if row.workload == "trace"]
    synthetic = [rows for rows in sweeps if rows[0].workload != "trace"]
    found = []
    if every_pool:
        found.append(_every_pool(sweeps))
    elif synthetic:
        found.append(_largest_pool(synthetic))
    if any(len(rows) > 1 for rows in synthetic):
        found.append(_losses(synthetic))
    if traces:
        found.append(_prefill(traces))
    return found


def _excess(row: Row) -> list[str]:
    return [f"{row.excess(variant):,.0f}" for variant in VARIANTS]


def _largest_pool(sweeps: Sweeps) -> Table:
    return Table(
        "hits",
        f"{_EXCESS}, in the largest pool:",
        ("workload", "layout", *VARIANTS),
        [(row.workload, row.layout, *_excess(row)) for *_, row in sweeps],
    )


def _every_pool(sweeps: Sweeps) -> Table:
    return Table(
        "every-pool",
        f"{_EXCESS}:",
        ("workload", "layout", "blocks", *VARIANTS),
        [
            (row.workload, row.layout, f"{row.blocks:,}", *_excess(row))
            for rows in sweeps
            for row in rows
        ],
    )


def _prefill(rows: Sequence[Row]) -> Table:
    return Table(
        "trace",
        f"Prefill of the trace's {rows[0].requests:,} warm requests as a multiple of "
        "the least possible:",
        ("layout", "blocks", *VARIANTS),
        [
            (
                row.layout,
                f"{row.blocks:,}",
                *(f"{row.prefill_ratio(v):.2f}" for v in VARIANTS),
            )
            for row in rows
        ],
        labels=1,
    )


def _losses(sweeps: Sweeps) -> Table:
    """One row for each sweep in which a patched variant ever hits less than stock."""
    losing = [rows for rows in sweeps if any(row.below_stock for row in rows)]
    pools = [row for rows in sweeps for row in rows]
    count = sum(row.below_stock for row in pools)
    caption = f"Patched hits less than stock in {count} of {len(pools)} pools."
    if losing:
        caption += (
            " The worst loss of each sweep, as a share of the limit, and its pool:"
        )
    return Table(
        "losses",
        caption,
        ("workload", "layout", NO_UNIT, PATCHED),
        [
            (
                rows[0].workload,
                rows[0].layout,
                *(_worst(rows, variant) for variant in (NO_UNIT, PATCHED)),
            )
            for rows in losing
        ],
    )


def _worst(rows: Sequence[Row], variant: str) -> str:
    row = max(rows, key=lambda row: row.loss(variant))
    if (loss := row.loss(variant)) <= 0:
        return "none"
    return f"{max(loss, 0.001):.1%} at {row.blocks:,}"
