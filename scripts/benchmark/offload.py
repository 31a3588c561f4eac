"""Prefill behind a CPU tier, beside stock's and beside a GPU pool of that size."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path

from benchmark import hits, prefill, replays
from benchmark.report import Table
from benchmark.sides import NO_UNIT, PATCHED, STOCK, Side, Sides
from kvpatch.advise.description import MAX_BLOCKS
from kvpatch.files import replace_file
from kvpatch.sim import Layout, Simulator
from kvpatch.sim.connectors import cpu_offload
from kvpatch.traffic import yardsticks
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.replay import Replayer
from kvpatch.traffic.yardsticks import Score

GPU = "gpu-pool"
"""The series with a unit and no tier, in a pool as large as the tier."""
POOL = 500_000
TIERS = 2_000_000, 4_000_000


@dataclass(frozen=True)
class Case:
    workload: Workload
    name: str
    layout: Layout
    pool_tokens: int
    tier_tokens: int


@dataclass(frozen=True)
class Outcome:
    score: Score
    blocks_stored: int
    blocks_loaded: int


@dataclass(frozen=True)
class Row:
    workload: str
    layout: str
    pool_tokens: int
    tier_tokens: int
    """Like the pool's: what it would hold of full attention alone."""
    requests: int
    outcomes: dict[str, Outcome]

    def ratio(self, variant: str, other: str) -> float:
        ours, theirs = self.outcomes[variant].score, self.outcomes[other].score
        return ours.prefill_tokens / theirs.prefill_tokens

    @property
    def worst(self) -> float:
        return max(self.ratio(variant, STOCK) for variant in (NO_UNIT, PATCHED))


@lru_cache(maxsize=1)
def _replayer(workload: Workload) -> Replayer:
    return Replayer(workload)


def replay(
    workload: Workload, layout: Layout, tier_blocks: int, in_flight: int = 1
) -> Outcome:
    """Runs in a `Side`. The pool and the tier start full of unrelated prompts."""
    simulator = Simulator(layout, **cpu_offload(tier_blocks) if tier_blocks else {})
    built = simulator.layout
    simulator.layout = replace(built, num_blocks=max(built.num_blocks, tier_blocks))
    simulator.fill_pool()
    simulator.layout = built
    found = _replayer(workload).run(simulator, in_flight=in_flight)
    simulator.drain()
    score = yardsticks.score(workload, found.hits, found.recomputed)
    return Outcome(
        score, simulator.worker.blocks_stored, simulator.worker.blocks_loaded
    )


def _plan(sides: Sides, case: Case) -> dict[str, tuple[Side, Layout, int]]:
    layout = hits.fitted(case.layout, case.workload)
    smallest = hits.smallest_pool(sides, layout)

    def blocks(tokens: int) -> int:
        count = round(tokens * prefill.blocks_per_token(layout))
        if not smallest <= count <= MAX_BLOCKS:
            raise BadInput(
                f"a pool or tier of {tokens:,} tokens",
                f"that is {count:,} blocks, but {case.workload.name} on {case.name} "
                f"needs {smallest:,}, and the limit is {MAX_BLOCKS:,}",
            )
        return count

    layout = replace(layout, num_blocks=blocks(case.pool_tokens))
    plain, tier = replace(layout, unit=None), blocks(case.tier_tokens)
    return {
        STOCK: (sides.stock, plain, tier),
        NO_UNIT: (sides.patched, plain, tier),
        PATCHED: (sides.patched, layout, tier),
        GPU: (sides.patched, replace(layout, num_blocks=tier), 0),
    }


def _start(
    side: Side,
    workload: Workload,
    layout: Layout,
    tier: int,
    cache: Path | None,
    in_flight: int = 1,
) -> Callable[[], Outcome]:
    """Queue a replay unless `cache` has it, and return a function that waits."""
    name = replays._name(workload, layout, True, in_flight)
    path = cache and cache / f"tier-{tier}-{name}"
    if path and path.exists():
        kept = json.loads(path.read_text())
        return lambda: Outcome(**kept | {"score": Score(**kept["score"])})
    future = side.submit("offload.replay", workload, layout, tier, in_flight)

    def wait() -> Outcome:
        outcome = future.result()
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, json.dumps(asdict(outcome)).encode())
        return outcome

    return wait


def measure(sides: Sides, cases: Sequence[Case], cache: Path | None) -> Iterator[Row]:
    """Stock's outcomes are kept in `cache`."""
    # All is planned before anything is queued, so a bad input stops the run at once.
    plans = [_plan(sides, case) for case in cases]
    pending = [
        {
            name: _start(
                side, case.workload, layout, tier, cache if name == STOCK else None
            )
            for name, (side, layout, tier) in plan.items()
        }
        for case, plan in zip(cases, plans, strict=True)
    ]
    for case, waits in zip(cases, pending, strict=True):
        yield Row(
            case.workload.name,
            case.name,
            case.pool_tokens,
            case.tier_tokens,
            len(case.workload.calls),
            {name: wait() for name, wait in waits.items()},
        )


def tables(rows: Sequence[Row]) -> list[Table]:
    others = STOCK, NO_UNIT, GPU
    tiered = STOCK, NO_UNIT, PATCHED
    labels = "workload", "layout", "pool", "tier"

    def label(row: Row) -> tuple[str, ...]:
        sizes = (f"{size / 1000:,.0f}k" for size in (row.pool_tokens, row.tier_tokens))
        return row.workload, row.layout, *sizes

    def prefills(row: Row) -> Iterator[str]:
        for outcome in row.outcomes.values():
            yield f"{outcome.score.prefill_ratio:.2f} ({outcome.score.median_excess:,})"
        yield " / ".join(f"{row.ratio(PATCHED, other):.3f}" for other in others)

    def copies(row: Row) -> Iterator[str]:
        for outcome in map(row.outcomes.__getitem__, tiered):
            yield f"{outcome.blocks_stored:,} / {outcome.blocks_loaded:,}"

    return [
        Table(
            "offload",
            "All prefill behind a CPU tier, as a multiple of the least possible. In "
            "brackets, the tokens that the median warm request recomputes beyond its "
            f"limit. `{GPU}` has no tier, and a pool of the tier's size. The last "
            f"column divides `{PATCHED}` by {' / '.join(f'`{x}`' for x in others)}:",
            (*labels, *tiered, GPU, "against"),
            [(*label(row), *prefills(row)) for row in rows],
        ),
        Table(
            "offload-copies",
            "Blocks copied to the CPU / from it:",
            (*labels, *tiered),
            [(*label(row), *copies(row)) for row in rows],
        ),
    ]
