"""Total prefill in a pool that is full, beside the median warm request."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark import hits, replays
from benchmark.report import Table
from benchmark.sides import NO_UNIT, PATCHED, STOCK, Side, Sides
from kvpatch.advise.description import MAX_BLOCKS
from kvpatch.sim import Layout
from kvpatch.traffic import yardsticks
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.yardsticks import Score

PLAIN, BEST = "plain", "stock-best"
POOLS = 4
TOLERANCE = 1.02
"""The most prefill, as a multiple of stock's, that `--check` lets pass."""
_INTERVAL = 8192
"""Stock also runs with the retention interval nearest to this."""
_SMALLEST_POOL = 100_000
_TURNOVERS = 24
"""How often the traffic's distinct tokens would fill the smallest pool."""
_ROOM = 1.25
"""A pool serves prompts that it holds this many times over."""


@dataclass(frozen=True)
class Row:
    workload: str
    layout: str
    pool_tokens: int
    """What the pool would hold of full attention alone."""
    blocks: int
    in_flight: int
    mean_in_flight: float
    requests: int
    least_tokens: int
    scores: dict[str, Score]
    best_setting: str | None

    def against_stock(self, variant: str) -> float:
        return self.scores[variant].prefill_tokens / self.scores[STOCK].prefill_tokens

    @property
    def worst(self) -> float:
        return max(map(self.against_stock, (NO_UNIT, PATCHED)))


@dataclass(frozen=True)
class Case:
    workload: Workload
    name: str
    layout: Layout
    pools: Sequence[int]
    """In tokens."""
    in_flight: int = 1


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
    return [int(float(f"{least:.0e}")) << step for step in range(POOLS)]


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


def measure(
    sides: Sides, cases: Sequence[Case], cache: Path | None
) -> Iterator[list[Row]]:
    """Yield each case's rows. Stock's hits are kept in `cache`."""
    # All is planned before anything is queued, so a bad input stops the run at once.
    plans = [_plan(sides, case) for case in cases]
    pending = [
        replays.start(sides, case.workload, plan, cache, True, case.in_flight)
        for case, plan in zip(cases, plans, strict=True)
    ]
    for case, plan, wait in zip(cases, plans, pending, strict=True):
        found, workload = wait(), case.workload
        rows = []
        for tokens in case.pools:
            scores = {
                variant: yardsticks.score(workload, replay.hits, replay.recomputed)
                for (pool, variant), replay in found.items()
                if pool == tokens
            }
            ours = {variant: scores.pop(variant) for variant in (NO_UNIT, PATCHED)}
            best = min(scores, key=lambda setting: scores[setting].prefill_tokens)
            theirs = {STOCK: scores[STOCK]}
            if case.in_flight == 1:
                plain = yardsticks.plain_hits(workload, tokens)
                theirs = {PLAIN: yardsticks.score(workload, plain)} | theirs
                theirs[BEST] = scores[best]
            rows.append(
                Row(
                    workload.name,
                    case.name,
                    tokens,
                    plan[tokens, STOCK][1].num_blocks,
                    case.in_flight,
                    found[tokens, STOCK].mean_in_flight,
                    len(workload.calls),
                    workload.least_prefill,
                    theirs | ours,
                    best if BEST in theirs else None,
                )
            )
        yield rows


def _plan(sides: Sides, case: Case) -> replays.Plan:
    layout = hits.fitted(case.layout, case.workload)
    layout = replace(layout, max_num_seqs=max(layout.max_num_seqs, case.in_flight))
    default = replace(layout, unit=None)
    variants: dict[str, tuple[Side, Layout]] = {STOCK: (sides.stock, default)}
    if case.in_flight == 1:
        block = layout.scheduler_block
        interval = max(round(_INTERVAL / block), 2) * block
        settings = {
            "dense": replace(default, retention=None),
            "sparse": replace(default, retention=0),
            f"every {interval}": replace(default, retention=interval),
            f"unit {layout.unit}": layout,
        }
        for name, setting in settings.items():
            if setting != default and not sides.stock.call("driver.refusal", setting):
                variants[name] = sides.stock, setting
    variants |= {NO_UNIT: (sides.patched, default), PATCHED: (sides.patched, layout)}
    blocks = {tokens: round(tokens * blocks_per_token(layout)) for tokens in case.pools}
    smallest = hits.smallest_pool(sides, layout)
    for tokens, count in blocks.items():
        if not smallest <= count <= MAX_BLOCKS:
            raise BadInput(
                f"a pool of {tokens:,} tokens",
                f"that is {count:,} blocks, but {case.workload.name} on {case.name} "
                f"needs {smallest:,}, and the limit is {MAX_BLOCKS:,}",
            )
    return {
        (tokens, variant): (side, replace(setting, num_blocks=count))
        for variant, (side, setting) in variants.items()
        for tokens, count in blocks.items()
    }


def tables(rows: Sequence[Row]) -> list[Table]:
    alone = [row for row in rows if row.in_flight == 1]
    together = [row for row in rows if row.in_flight > 1]
    caption = (
        "All prefill as a multiple of the least possible. In brackets, the tokens that "
        "the median warm request recomputes beyond its limit"
    )
    found = [_table("prefill", caption, alone)]
    if together:
        caption = f"The same with up to {together[0].in_flight} requests in flight"
        found.append(_table("in-flight", caption, together))
    return found


def _table(name: str, caption: str, rows: Sequence[Row]) -> Table:
    def cells(row: Row) -> Iterator[str]:
        yield from (row.workload, row.layout, f"{row.pool_tokens / 1000:,.0f}k")
        if row.in_flight > 1:
            yield f"{row.mean_in_flight:.1f}"
        for variant, score in row.scores.items():
            median = "" if variant == PLAIN else f" ({score.median_excess:,})"
            yield f"{score.prefill_ratio:.2f}{median}"
        yield " / ".join(f"{row.against_stock(v):.3f}" for v in (NO_UNIT, PATCHED))

    over = sum(row.worst > TOLERANCE for row in rows)
    return Table(
        name,
        f"{caption}. The series needs at most {max(row.worst for row in rows):.3f} "
        f"times stock's prefill, and over {TOLERANCE} in {over} of {len(rows)} pools:",
        (
            *("workload", "layout", "pool"),
            *["mean in flight"] * (rows[0].in_flight > 1),
            *(*rows[0].scores, "against stock"),
        ),
        [tuple(cells(row)) for row in rows],
    )
