"""Total prefill in a pool that is full, alone or behind a CPU tier."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark import replays
from benchmark.replays import Job
from benchmark.report import Table
from benchmark.sides import NO_UNIT, PATCHED, STOCK, STOCK_UNIT, VARIANTS, Sides
from kvpatch.advise.description import MAX_BLOCKS
from kvpatch.side import Side
from kvpatch.sim import Layout
from kvpatch.traffic import yardsticks
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.yardsticks import Score

PLAIN = "plain"
TOLERANCE = 1.02
"""The most prefill, as a multiple of stock's, that `--check` lets pass."""
_POOLS = 4
_SMALLEST_POOL = 100_000
_TURNOVERS = 24
"""How often the traffic's distinct tokens would fill the smallest pool."""
_ROOM = 1.25
"""A pool serves prompts that it holds this many times over."""


@dataclass(frozen=True)
class Case:
    workload: Workload
    name: str
    layout: Layout
    pool_tokens: int
    """What the pool would hold of full attention alone."""
    tier_tokens: int = 0
    in_flight: int = 1


@dataclass(frozen=True)
class Row:
    workload: str
    layout: str
    pool_tokens: int
    tier_tokens: int
    blocks: int
    in_flight: int
    mean_in_flight: float
    requests: int
    least_tokens: int
    scores: dict[str, Score]
    copies: dict[str, tuple[int, int]]
    """The blocks stored in the tier, and those loaded from it."""

    def against_stock(self) -> list[float]:
        """With no unit on either side; and with one, against stock's better setting."""
        tokens = {name: score.prefill_tokens for name, score in self.scores.items()}
        better = min(tokens[STOCK], tokens.get(STOCK_UNIT, tokens[STOCK]))
        no_unit = tokens.get(NO_UNIT, tokens[PATCHED])
        return [no_unit / tokens[STOCK], tokens[PATCHED] / better]

    @property
    def worst(self) -> float:
        return max(self.against_stock())


def _longest_by_conversation(workload: Workload) -> dict[int, int]:
    longest: dict[int, int] = defaultdict(int)
    for call in workload.calls:
        longest[call.session] = max(longest[call.session], call.length)
    return longest


def pool_sizes(workload: Workload) -> list[int]:
    """Pools that each double the last, from one that the traffic overruns by far."""
    lengths = sorted(_longest_by_conversation(workload).values())
    usual = lengths[(len(lengths) - 1) * 4 // 5]
    least = max(workload.least_prefill / _TURNOVERS, 2 * usual, _SMALLEST_POOL)
    return [int(float(f"{least:.0e}")) << step for step in range(_POOLS)]


def fitting(workload: Workload, pool_tokens: int) -> Workload:
    """Leave out the conversations that outgrow a pool."""
    longest = _longest_by_conversation(workload)
    calls = [c for c in workload.calls if longest[c.session] * _ROOM <= pool_tokens]
    if not calls:
        problem = f"a pool of {pool_tokens:,} tokens holds none of its conversations"
        raise BadInput(workload.name, problem)
    return Workload(workload.name, tuple(calls))


def blocks_per_token(layout: Layout) -> float:
    full = [group for group in layout.groups if group.kind in ("full", "mla")]
    return sum(1 / layout.span(group) for group in full or layout.groups)


def measure(sides: Sides, cases: Sequence[Case], cache: Path | None) -> Iterator[Row]:
    """Stock's outcomes are kept in `cache`."""
    # All is planned before anything is queued, so a bad input stops the run at once.
    plans = [_plan(sides, case) for case in cases]
    pending = [
        {
            variant: replays.start(side, job, cache if side is sides.stock else None)
            for variant, (side, job) in plan.items()
        }
        for plan in plans
    ]
    for case, plan, waits in zip(cases, plans, pending, strict=True):
        outcomes = {variant: wait() for variant, wait in waits.items()}
        workload = case.workload
        plain = yardsticks.plain_hits(workload, max(case.pool_tokens, case.tier_tokens))
        scores = {variant: outcome.score for variant, outcome in outcomes.items()}
        yield Row(
            workload.name,
            case.name,
            case.pool_tokens,
            case.tier_tokens,
            plan[STOCK][1].layout.num_blocks,
            case.in_flight,
            outcomes[STOCK].mean_in_flight,
            len(workload.calls),
            workload.least_prefill,
            {PLAIN: yardsticks.score(workload, plain)} | scores,
            {name: (x.blocks_stored, x.blocks_loaded) for name, x in outcomes.items()},
        )


def _plan(sides: Sides, case: Case) -> dict[str, tuple[Side, Job]]:
    layout = replace(
        case.layout,
        max_model_len=case.workload.longest + case.layout.spec_tokens + 2,
        max_num_seqs=max(case.layout.max_num_seqs, case.in_flight),
    )
    smallest = sides.smallest_pool(layout)

    def blocks(tokens: int) -> int:
        count = round(tokens * blocks_per_token(layout))
        if not smallest <= count <= MAX_BLOCKS:
            raise BadInput(
                f"a pool or tier of {tokens:,} tokens",
                f"that is {count:,} blocks, but {case.workload.name} on {case.name} "
                f"needs {smallest:,}, and the limit is {MAX_BLOCKS:,}",
            )
        return count

    tier = case.tier_tokens and blocks(case.tier_tokens)
    variants = sides.variants(replace(layout, num_blocks=blocks(case.pool_tokens)))
    return {
        variant: (side, Job(case.workload, own, tier, case.in_flight))
        for variant, (side, own) in variants.items()
    }


def tables(rows: Sequence[Row]) -> list[Table]:
    by_name: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        name = "prefill" if row.in_flight == 1 else "in-flight"
        by_name["offload" if row.tier_tokens else name].append(row)
    return [_table(name, its_rows) for name, its_rows in by_name.items()]


def _table(name: str, rows: Sequence[Row]) -> Table:
    setting = {
        "prefill": "One request at a time",
        "in-flight": f"Up to {rows[0].in_flight} requests in flight",
        "offload": "Behind a CPU tier",
    }
    over = sum(row.worst > TOLERANCE for row in rows)
    return Table(
        name,
        f"{setting[name]}. The series needs at most {max(r.worst for r in rows):.3f} "
        f"times stock's prefill, and over {TOLERANCE} in {over} of {len(rows)} rows:",
        ("workload", "layout", "pool", PLAIN, *VARIANTS, "against stock"),
        [tuple(_cells(row)) for row in rows],
    )


def _cells(row: Row) -> Iterator[str]:
    sizes = filter(None, (row.pool_tokens, row.tier_tokens))
    yield from (row.workload, row.layout)
    yield " + ".join(f"{tokens / 1000:,.0f}k" for tokens in sizes)
    yield f"{row.scores[PLAIN].prefill_ratio:.2f}"
    for score in map(row.scores.get, VARIANTS):
        yield f"{score.prefill_ratio:.2f} ({score.median_excess:,})" if score else "-"
    yield " / ".join(f"{ratio:.2f}" for ratio in row.against_stock())
