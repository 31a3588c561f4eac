"""How the time of one prefix lookup grows with the prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmark import hits
from benchmark.report import Table
from benchmark.sides import PATCHED, STOCK, Sides
from kvpatch.sim import Layout
from kvpatch.traffic.calls import Call, Workload

LENGTHS = (100_000, 1_000_000)


@dataclass(frozen=True)
class Row:
    layout: str
    case: str
    variant: str
    prompt_tokens: int
    hit_tokens: int
    seconds: float
    calls: int
    """Function calls: unlike the time, they don't depend on the CPU's caches."""


def probes(length: int) -> dict[str, Call]:
    """Requests that follow the first of them."""
    reply, half = (2, 1), length // 2
    return {
        "resend": Call(((1, length),), reply),
        "branch": Call(((1, half), (3, length - half)), reply),
        "new": Call(((3, length),), reply),
    }


def measure(
    sides: Sides, layouts: dict[str, Layout], lengths: Sequence[int] = LENGTHS
) -> Iterator[list[Row]]:
    """The pool is the smallest, so a branch finds full attention and nothing else."""
    for name, layout in layouts.items():
        rows = []
        for length in lengths:
            calls = probes(length)
            fitted = hits.fitted(layout, Workload("lookup", tuple(calls.values())))
            fitted = replace(fitted, num_blocks=hits.smallest_pool(sides, fitted))
            variants = sides.variants(fitted)
            for variant in (STOCK, PATCHED):
                side, settings = variants[variant]
                found = side.call("meters.lookups", settings, calls["resend"], calls)
                rows += [
                    Row(name, case, variant, length, hit, nanoseconds / 1e9, count)
                    for case, (hit, nanoseconds, count) in found.items()
                ]
        yield rows


def table(rows: Sequence[Row]) -> Table:
    short, long = min(r.prompt_tokens for r in rows), max(r.prompt_tokens for r in rows)
    found = {(r.layout, r.case, r.variant, r.prompt_tokens): r for r in rows}

    def cells(layout: str, case: str) -> Iterator[str]:
        pairs = [
            (found[layout, case, variant, short], found[layout, case, variant, long])
            for variant in (STOCK, PATCHED)
        ]
        yield from (f"{last.seconds * 1e3:.2f}" for _, last in pairs)
        yield from (f"{last.seconds / first.seconds:.1f}" for first, last in pairs)
        first, last = pairs[1]
        yield f"{last.calls / first.calls:.1f}"

    return Table(
        "lookup",
        f"Milliseconds to look up {long:,} tokens, and growth from {short:,}:",
        (
            *("layout", "prompt", "stock, ms", "patched, ms"),
            *("stock's time", "patched's time", "patched's calls"),
        ),
        [
            (layout, case, *cells(layout, case))
            for layout, case in dict.fromkeys((r.layout, r.case) for r in rows)
        ],
    )
