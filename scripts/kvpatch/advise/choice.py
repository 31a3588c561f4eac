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
    def flags(self) -> list[str]:
        return [
            *["--prefix-match-unit", str(self.unit)] * bool(self.unit),
            *["--prefix-cache-retention-interval", "None"] * self.dense,
            *["--prefix-cache-resume-policy", "fixed"] * self.fixed_policy,
        ]

    @property
    def name(self) -> str:
        words = ["patched" if self.patched else "stock"]
        words += [f"unit {self.unit}"] * bool(self.unit)
        words += ["dense retention"] * self.dense + ["fixed policy"] * self.fixed_policy
        return ", ".join(words)


@dataclass(frozen=True)
class Row:
    variant: Variant
    prefill_tokens: int
    median_excess: int
    scheduler_ms: float
    p95_excess: int = 0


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


def best(rows: Sequence[Row]) -> Row:
    """The patched row to use: that with no flag, unless another clearly gains."""
    return _best([row for row in rows if row.variant.patched])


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


def _adds_to(variant: Variant, base: Variant) -> bool:
    return set(base.flags) < set(variant.flags)


def _pays(row: Row, base: Row) -> bool:
    return row.prefill_tokens < base.prefill_tokens * (1 - WORTHWHILE) or (
        row.median_excess <= base.median_excess - NOTICEABLE
        and row.prefill_tokens <= base.prefill_tokens * (1 + EQUAL)
    )


def _best_of_stock(rows: Sequence[Row]) -> Row | None:
    stock = [row for row in rows if not row.variant.patched]
    return _best(stock) if stock else None


def _enough(rows: Sequence[Row]) -> Row | None:
    """The stock row to use, if the series gains less over it than a flag must."""
    chosen = best(rows)
    stock = [r for r in rows if not r.variant.patched and not _pays(chosen, r)]
    return _best_of_stock(stock)


def follow_ups(rows: Sequence[Row], has_resume_policy: bool) -> list[Variant]:
    """What else is worth a replay, given the first round's rows."""
    chosen = best(rows)
    unit = chosen.variant.unit
    variants = [Variant(False, unit)] * bool(unit)
    for row in rows:
        wins = row.prefill_tokens * (1 + WORTHWHILE) < chosen.prefill_tokens
        if wins and row.variant.dense:
            variants.append(replace(chosen.variant, dense=True))
            variants += [Variant(True, dense=True), Variant(False, unit, dense=True)]
        elif wins and has_resume_policy:
            variants.append(Variant(True, fixed_policy=True))
    tried = {row.variant for row in rows}
    return [variant for variant in dict.fromkeys(variants) if variant not in tried]


def reason(rows: Sequence[Row], refusals: dict[Variant, str], layout: Layout) -> str:
    """Say why `best` has its flags, or has no unit."""
    chosen = best(rows)
    (plain,) = (row for row in rows if row.variant == Variant(True))
    with_unit = [row for row in rows if row.variant.patched and row.variant.unit]
    if chosen.variant.flags:
        return f"Against no flag, {_compared(chosen, plain)}."
    if with_unit:
        rival = min(with_unit, key=lambda row: row.prefill_tokens)
        return (
            f"No unit pays on this traffic in this pool: with the best, "
            f"{rival.variant.unit}, {_compared(rival, plain)}."
        )
    for variant, refusal in refusals.items():
        if variant.patched and variant.unit:
            return f"vLLM refuses a unit for this model: {refusal}"
    block = max(layout.span(group) for group in layout.groups)
    return f"No unit of {FINEST_UNIT} or more fits inside blocks of {block} tokens."


def _compared(row: Row, base: Row) -> str:
    change = row.prefill_tokens / base.prefill_tokens - 1
    total = f"{abs(change):.1%} {'higher' if change > 0 else 'lower'}"
    return (
        f"total prefill is {'the same' if total.startswith('0.0%') else total}, "
        f"and the median warm request recomputes {row.median_excess:,} tokens against "
        f"{base.median_excess:,}"
    )
