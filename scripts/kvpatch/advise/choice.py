"""Which units to try, and which flags the figures speak for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvpatch.sim.layout import Layout

FINEST_UNIT = 16
"""A finer unit saves a request under 16 tokens, and multiplies the hashing."""
EQUAL = 0.005
"""Total prefill within this share counts as the same."""
WORTHWHILE = 0.01
"""A flag must save this share of all prefill, or..."""
NOTICEABLE = 64
"""...this many tokens of the median warm request, at no cost in total prefill."""
RETENTION_VARIABLE = "VLLM_PREFIX_CACHE_RETENTION_INTERVAL"
"""Sets the interval in a release that has no flag for it. Unset is dense."""


@dataclass(frozen=True)
class Variant:
    """One side, and how it departs from the user's flags."""

    patched: bool
    unit: int | None = None
    dense: bool = False
    fixed_policy: bool = False

    def applied_to(self, layout: Layout) -> Layout:
        return replace(
            layout,
            unit=self.unit,
            retention=None if self.dense else layout.retention,
            resume_policy="fixed" if self.fixed_policy else layout.resume_policy,
        )

    @property
    def _changes(self) -> dict[str, str]:
        """The flag of each, by its name."""
        changes = {}
        if self.unit:
            changes[f"unit {self.unit}"] = f"--prefix-match-unit {self.unit}"
        if self.dense:
            changes["dense retention"] = "--prefix-cache-retention-interval None"
        if self.fixed_policy:
            changes["fixed policy"] = "--prefix-cache-resume-policy fixed"
        return changes

    @property
    def flags(self) -> list[str]:
        return " ".join(self._changes.values()).split()

    @property
    def name(self) -> str:
        return ", ".join(["patched" if self.patched else "stock", *self._changes])


@dataclass(frozen=True)
class Row:
    variant: Variant
    prefill_tokens: int
    median_excess: int
    scheduler_ms: float
    p95_excess: int = 0
    hits: Sequence[int] = ()


def units(layout: Layout) -> list[int]:
    """The units that divide every block, thinned so that each doubles the last."""
    sizes = {layout.span(group) for group in layout.groups}
    common = math.gcd(*sizes)
    step = math.gcd(common, FINEST_UNIT)
    found: list[int] = []
    for unit in range(step, min(common, max(sizes) - 1) + 1, step):
        is_coarse = unit >= min(common, FINEST_UNIT)
        if is_coarse and common % unit == 0 and unit >= 2 * max(found, default=0):
            found.append(unit)
    return found


def first_round(layout: Layout, given_units: Sequence[int] | None) -> list[Variant]:
    variants = [Variant(False), Variant(False, layout.unit)]
    is_sparse = any(group.kind not in ("full", "mla") for group in layout.groups)
    if is_sparse and layout.retention is not None:
        variants.append(Variant(False, dense=True))
    tried = {*(given_units or units(layout)), layout.unit or 0}
    variants += [Variant(True, unit or None) for unit in sorted({0, *tried})]
    return list(dict.fromkeys(variants))


def second_round(rows: Sequence[Row], has_resume_policy: bool) -> list[Variant]:
    """What else is worth a replay, given the first round's rows."""
    chosen = best_patched(rows)
    unit = chosen.variant.unit or (_best_with_a_unit(rows) or chosen).variant.unit
    variants = [Variant(False, unit)]
    for row in rows:
        wins = row.prefill_tokens * (1 + WORTHWHILE) < chosen.prefill_tokens
        if wins and row.variant.dense:
            variants.append(Variant(True, dense=True))
            variants += [Variant(side, unit, dense=True) for side in (True, False)]
        elif wins and has_resume_policy:
            variants.append(Variant(True, fixed_policy=True))
    tried = {row.variant for row in rows}
    return [variant for variant in dict.fromkeys(variants) if variant not in tried]


def best_patched(rows: Sequence[Row]) -> Row:
    """The row to use with the series: that with no flag, unless another gains."""
    return _best([row for row in rows if row.variant.patched])


def best_stock(rows: Sequence[Row]) -> Row | None:
    stock = [row for row in rows if not row.variant.patched]
    return _best(stock) if stock else None


def enough(rows: Sequence[Row]) -> Row | None:
    """The stock row to use, if the series gains less over it than a flag must."""
    chosen = best_patched(rows)
    return best_stock([row for row in rows if not _pays(chosen, row)])


def _best(rows: Sequence[Row]) -> Row:
    # Each flag must pay for itself.
    earned = [
        row
        for row in rows
        if all(_pays(row, base) for base in rows if _adds_to(row.variant, base.variant))
    ]
    least = min(row.prefill_tokens for row in earned)
    frugal = [row for row in earned if row.prefill_tokens <= least * (1 + EQUAL)]
    quickest = min(row.median_excess for row in frugal)
    good = [row for row in frugal if row.median_excess < quickest + NOTICEABLE]
    # The fewest flags, and then the least hashing.
    return min(good, key=lambda r: (len(r.variant.flags), -(r.variant.unit or 0)))


def _best_with_a_unit(rows: Sequence[Row]) -> Row | None:
    with_unit = (row for row in rows if row.variant.patched and row.variant.unit)
    return min(with_unit, key=lambda row: row.prefill_tokens, default=None)


def _adds_to(variant: Variant, base: Variant) -> bool:
    return set(base.flags) < set(variant.flags)


def _pays(row: Row, base: Row) -> bool:
    return row.prefill_tokens < base.prefill_tokens * (1 - WORTHWHILE) or (
        row.median_excess <= base.median_excess - NOTICEABLE
        and row.prefill_tokens <= base.prefill_tokens * (1 + EQUAL)
    )


def reason(rows: Sequence[Row], refusals: dict[Variant, str], layout: Layout) -> str:
    """Say why `best_patched` has its flags, or has no unit."""
    chosen = best_patched(rows)
    (plain,) = (row for row in rows if row.variant == Variant(True))
    if chosen.variant.flags:
        return f"Against no flag, {compared(chosen, plain)}."
    if rival := _best_with_a_unit(rows):
        return (
            f"No unit pays on this traffic in this pool: with the best, "
            f"{rival.variant.unit}, {compared(rival, plain)}."
        )
    for variant, refusal in refusals.items():
        if variant.patched and variant.unit:
            return f"vLLM refuses a unit for this model: {refusal}"
    block = max(layout.span(group) for group in layout.groups)
    return f"No unit of {FINEST_UNIT} or more fits inside blocks of {block} tokens."


def compared(row: Row, base: Row) -> str:
    change = row.prefill_tokens / base.prefill_tokens - 1
    total = f"{abs(change):.1%} {'higher' if change > 0 else 'lower'}"
    return (
        f"total prefill is {'the same' if total.startswith('0.0%') else total}, "
        f"and the median warm request recomputes {row.median_excess:,} tokens against "
        f"{base.median_excess:,}"
    )


def trades(best: Row, rows: Sequence[Row]) -> list[str]:
    """What some other row does clearly better, and what its kind of row gives up."""
    found = []
    rival = min(rows, key=lambda row: row.prefill_tokens)
    if (more := best.prefill_tokens / rival.prefill_tokens - 1) > EQUAL:
        found.append(f"{more:.1%} more prefill than `{rival.variant.name}`")
    for place, field in (
        ("median", "median_excess"),
        ("95th percentile", "p95_excess"),
    ):
        rival = min(rows, key=lambda row: getattr(row, field))
        ours, theirs = getattr(best, field), getattr(rival, field)
        if ours >= theirs + NOTICEABLE:
            found.append(
                f"{ours:,} tokens recomputed at the {place}, where "
                f"`{rival.variant.name}` has {theirs:,}"
            )
    base = rows[0]
    if best.scheduler_ms > max(1.25 * base.scheduler_ms, base.scheduler_ms + 0.1):
        found.append(
            f"{best.scheduler_ms:.1f} ms of scheduling a request, where "
            f"`{base.variant.name}` has {base.scheduler_ms:.1f}"
        )
    if best.variant.unit:
        found.append("a hit's length tells clients more (see cache_salt)")
    if not best.variant.patched:
        found.append("none of the series' fixes (see `kvpatch check`)")
    return found
