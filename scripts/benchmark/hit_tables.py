"""The tables of the `hits` part."""

from collections.abc import Sequence

from benchmark.hits import Row
from benchmark.report import Table, grid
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
    pools = [row for rows in sweeps for row in rows]
    count = sum(row.below_stock for row in pools)
    return grid(
        "losses",
        f"Patched hits less than stock in {count} of {len(pools)} pools. The loss in "
        f"the worst pool, as a share of the limit ({NO_UNIT} / {PATCHED}):",
        {
            (rows[0].layout, rows[0].workload): " / ".join(
                _worst(rows, variant) for variant in (NO_UNIT, PATCHED)
            )
            for rows in sweeps
        },
    )


def _worst(rows: Sequence[Row], variant: str) -> str:
    loss = max(row.loss(variant) for row in rows)
    return f"{max(loss, 0.01):.0%}" if loss > 0 else "0"
