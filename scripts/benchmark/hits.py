"""Hits against the limit, for each workload, layout and pool size."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark.inputs import BadInput
from benchmark.sides import NO_UNIT, PATCHED, STOCK, Side, Sides
from benchmark.traffic import Workload
from kvpatch.files import replace_file
from kvpatch.sim import Layout
from rig.paths import SCRIPTS

# Blocks that one call may leave in a group besides its pages: copies and states.
_SPARE_BLOCKS = 4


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


def roomy_pool(workload: Workload, layout: Layout, smallest: int) -> int:
    """A pool that evicts nothing, even under dense retention."""
    pairs = zip(workload.calls, workload.limits, strict=True)
    return smallest + sum(
        (call.length + call.reply[1] - limit) // layout.span(group) + _SPARE_BLOCKS
        for call, limit in pairs
        for group in layout.groups
    )


def pool_sizes(smallest: int, roomy: int, count: int) -> list[int]:
    """`count` sizes in equal ratios. One alone is the roomy pool."""
    steps = (step / max(count - 1, 1) for step in range(count))
    return sorted({round(roomy * (smallest / roomy) ** step) for step in steps})


def fitted(layout: Layout, workload: Workload) -> Layout:
    return replace(layout, max_model_len=workload.longest + layout.spec_tokens + 1)


def smallest_pool(sides: Sides, layout: Layout) -> int:
    """The least that starts, and a block a group: stock can stall without those."""
    both = (sides.stock, sides.patched)
    least = max(side.call("driver.smallest_pool", layout) for side in both)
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
        {
            side: _start(
                side,
                sweep,
                [layout for owner, layout in plan.values() if owner is side],
                cache if side is sides.stock else None,
            )
            for side in (sides.stock, sides.patched)
        }
        for sweep, plan in zip(sweeps, plans, strict=True)
    ]
    for sweep, plan, waits in zip(sweeps, plans, pending, strict=True):
        results = {side: wait() for side, wait in waits.items()}
        pools: dict[int, dict[str, list[int]]] = {}
        for (blocks, variant), (side, layout) in plan.items():
            pools.setdefault(blocks, {})[variant] = results[side][layout]
        has_unit = bool(plan[min(pools), STOCK][1].unit)
        yield [_row(sweep, blocks, hits, has_unit) for blocks, hits in pools.items()]


def _plan(sides: Sides, sweep: Sweep) -> dict[tuple[int, str], tuple[Side, Layout]]:
    layout = fitted(sweep.layout, sweep.workload)
    smallest = smallest_pool(sides, layout)
    if isinstance(sweep.pools, int):
        roomy = roomy_pool(sweep.workload, layout, smallest)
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


def _start(
    side: Side, sweep: Sweep, layouts: list[Layout], cache: Path | None
) -> Callable[[], dict[Layout, list[int]]]:
    """Queue the replays, and return a function that waits for their hits."""
    paths = {x: cache / _key(sweep, x) for x in layouts} if cache else {}
    hits = {x: json.loads(p.read_text()) for x, p in paths.items() if p.exists()}
    missing = [layout for layout in dict.fromkeys(layouts) if layout not in hits]
    arguments = sweep.workload, missing, sweep.full_pool
    future = side.submit("driver.replay", *arguments) if missing else None

    def wait() -> dict[Layout, list[int]]:
        for layout, found in zip(
            missing, future.result() if future else [], strict=True
        ):
            hits[layout] = found
            if cache:
                cache.mkdir(parents=True, exist_ok=True)
                replace_file(paths[layout], json.dumps(found).encode())
        return hits

    return wait


def _key(sweep: Sweep, layout: Layout) -> str:
    inputs = f"{sweep.workload.digest} {sweep.full_pool} {layout}"
    digest = hashlib.sha256(inputs.encode())
    for code in ("benchmark/driver.py", "kvpatch/sim/*.py"):
        for path in sorted(SCRIPTS.glob(code)):
            digest.update(path.read_bytes())
    return f"{digest.hexdigest()[:32]}.json"


def _row(
    sweep: Sweep, blocks: int, hits: dict[str, list[int]], stock_has_unit: bool
) -> Row:
    workload = sweep.workload
    for variant, found in hits.items():
        for index, (hit, limit) in enumerate(zip(found, workload.limits, strict=True)):
            if hit > limit:
                raise RuntimeError(
                    f"{variant} hits {hit} tokens of request {index} in {workload.name}"
                    f" on {sweep.name}, but only {limit} were ever computed"
                )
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
