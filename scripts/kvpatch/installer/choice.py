"""Which patches --only, --fixes and --skip ask for."""

from collections.abc import Sequence

from kvpatch.errors import UsageError, note
from kvpatch.pins import Pin, all_pins
from kvpatch.series import (
    Patch,
    all_names,
    closure,
    dependents,
    fixed_upstream,
    name_of,
    named,
    read_series,
    require_series,
)


def still_carried(pin: Pin, names: Sequence[str]) -> list[Patch]:
    """Return the patches of these names. One whose fix the release has selects none."""
    series, wanted = read_series(pin), {name_of(name) for name in names}
    if unknown := wanted - all_names(series):
        fixed = fixed_upstream(pin)
        for name in sorted(unknown & fixed.keys()):
            note(f"{name} is not needed: upstream has the fix since {fixed[name]}")
            wanted.remove(name)
    return named(series, wanted)


def choose(
    pin: Pin, only: Sequence[str], fixes: bool, skip: Sequence[str]
) -> list[Patch]:
    """Return --only and --fixes together, less --skip and all that requires it."""
    series, asked = require_series(pin), still_carried(pin, only)
    wanted = list(series)
    if only or fixes:
        every_fix = [patch for patch in series if fixes and patch.kind == "fix"]
        wanted = closure(series, [*asked, *every_fix])
    skipped = named(series, _known_here(series, skip))
    for patch in skipped:
        if patch.name not in map(name_of, skip):
            old = ", ".join(sorted(patch.names.intersection(map(name_of, skip))))
            note(f"skipping all of {patch.name}, which replaces {old}")
    out = dependents(series, [patch.name for patch in skipped])
    for patch in out:
        if patch in asked and patch not in skipped:
            raise UsageError(
                f"{patch.name} requires a patch that --skip names: drop one of the two"
            )
    if too := [patch.name for patch in out if patch in wanted and patch not in skipped]:
        note(f"also skipping what requires that: {', '.join(too)}")
    chosen = [patch for patch in wanted if patch not in out]
    if wanted and not chosen:
        raise UsageError("these options leave no patch: choose one")
    return chosen


def _known_here(series: Sequence[Patch], skip: Sequence[str]) -> set[str]:
    """Skipping another release's patch is no mistake, so one command serves all."""
    names = {name_of(name) for name in skip}
    if unknown := names - all_names(series):
        names -= unknown & all_names(p for pin in all_pins() for p in read_series(pin))
    return names
