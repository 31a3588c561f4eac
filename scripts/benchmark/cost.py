"""What the scheduler spends: CPU time, memory, pool keys and KV events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmark import hits
from benchmark.report import Table
from benchmark.sides import NO_UNIT, PATCHED, STOCK, Side, Sides
from kvpatch.sim import Layout
from kvpatch.traffic import synthetic
from kvpatch.traffic.calls import Call, Workload
from kvpatch.traffic.replay import roomy_pool

# Chat is mostly decode, and a resend mostly lookup and prefill.
WORKLOADS = ("chat", "resend")
BATCH = 8
WAVES = 2
NO_WINDOW = "stock-no-window"
"""Stock with the unit, which it takes once the sliding groups are gone."""


@dataclass(frozen=True)
class Cost:
    hashing_seconds: float
    scheduling_seconds: float
    peak_bytes: int
    keys: int
    events: int
    event_bytes: int


@dataclass(frozen=True)
class Row:
    workload: str
    layout: str
    blocks: int
    requests: int
    costs: dict[str, Cost]

    def milliseconds(self, variant: str) -> str:
        """Hashing and scheduling, per request."""
        cost = self.costs[variant]
        seconds = cost.hashing_seconds, cost.scheduling_seconds
        return " + ".join(f"{part / self.requests * 1e3:.1f}" for part in seconds)

    def ratio(self, field: str, variant: str, base: str) -> str:
        theirs = getattr(self.costs[base], field)
        return f"{getattr(self.costs[variant], field) / theirs:.2f}" if theirs else "-"


def batches_of(name: str) -> list[list[Call]]:
    """BATCH sessions run side by side to their end, and then the next wave does."""
    calls = synthetic.synthetic(name, BATCH * WAVES).calls
    ordered = sorted(calls, key=lambda call: call.session // BATCH)
    return [ordered[i : i + BATCH] for i in range(0, len(ordered), BATCH)]


def measure(
    sides: Sides,
    layouts: dict[str, Layout],
    names: Sequence[str],
    repeats: int,
    full_pool: bool,
) -> Iterator[Row]:
    for workload in names:
        batches = batches_of(workload)
        calls = tuple(call for batch in batches for call in batch)
        first_wave = Workload(workload, calls[: len(calls) // WAVES])
        for name, layout in layouts.items():
            layout = hits.fitted(layout, Workload(workload, calls))
            smallest = hits.smallest_pool(sides, layout)
            blocks = roomy_pool(first_wave, layout, smallest)
            variants = _variants(sides, replace(layout, num_blocks=blocks))
            costs = _costs(variants, batches, repeats, full_pool)
            yield Row(workload, name, blocks, len(calls), costs)


def _variants(sides: Sides, layout: Layout) -> dict[str, tuple[Side, Layout]]:
    plain = replace(layout, unit=None)
    variants = {STOCK: (sides.stock, plain), NO_UNIT: (sides.patched, plain)}
    if layout.unit:
        variants[PATCHED] = sides.patched, layout
        bare = replace(layout, groups=tuple(g for g in layout.groups if not g.window))
        # With one group stock ignores the unit, so that would compare nothing.
        if len(bare.groups) > 1 and not sides.stock.call("driver.refusal", bare):
            variants[NO_WINDOW] = sides.stock, bare
    return variants


def _costs(
    variants: dict[str, tuple[Side, Layout]],
    batches: list[list[Call]],
    repeats: int,
    full_pool: bool,
) -> dict[str, Cost]:
    runs = [laps(variants, batches, full_pool) for _ in range(repeats)]
    sizes = {
        name: (
            side.submit("meters.peak_bytes", layout, batches, full_pool),
            side.submit(
                "meters.metadata", replace(layout, kv_events=True), batches, full_pool
            ),
        )
        for name, (side, layout) in variants.items()
    }
    return {
        name: Cost(
            least_seconds([run[name]["hashing"] for run in runs]),
            least_seconds([run[name]["scheduling"] for run in runs]),
            peak.result(),
            *metadata.result(),
        )
        for name, (peak, metadata) in sizes.items()
    }


def laps(
    variants: dict[str, tuple[Side, Layout]], batches: list[list[Call]], full_pool: bool
) -> dict[str, dict[str, list[int]]]:
    """The variants take turns at each batch, so that they see the same machine."""
    for name, (side, layout) in variants.items():
        side.call("meters.start_timing", name, layout, full_pool)
    for batch in batches:
        for name, (side, _) in variants.items():
            side.call("meters.time_batch", name, batch)
    return {
        name: side.call("meters.stop_timing", name)
        for name, (side, _) in variants.items()
    }


def least_seconds(runs: Sequence[Sequence[int]]) -> float:
    """Sum each lap's best time: a disturbance rarely meets one lap in every run."""
    return sum(map(min, zip(*runs, strict=True))) / 1e9


def tables(rows: Sequence[Row]) -> list[Table]:
    fields = {
        "hashing": "hashing_seconds",
        "scheduling": "scheduling_seconds",
        "memory": "peak_bytes",
        "pool keys": "keys",
        "KV events": "events",
        "event bytes": "event_bytes",
    }

    def table(name: str, caption: str, variant: str, base: str) -> Table:
        cells = [
            (
                row.workload,
                row.layout,
                row.milliseconds(base),
                *(row.ratio(field, variant, base) for field in fields.values()),
            )
            for row in rows
            if {variant, base} <= row.costs.keys()
        ]
        return Table(name, caption, ("workload", "layout", "stock, ms", *fields), cells)

    found = (
        table("cost", "Patched over stock, both with no unit:", NO_UNIT, STOCK),
        table("cost-unit", "Patched with the unit over stock without:", PATCHED, STOCK),
        table(
            "cost-window",
            "Patched over stock without the sliding groups, both with the unit:",
            PATCHED,
            NO_WINDOW,
        ),
    )
    return [table for table in found if table.rows]
