"""Which series suits a vLLM that is not exactly one of the releases."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvpatch.installer.checkout import Checkout
from kvpatch.installer.install import Install
from kvpatch.installer.survey import State
from kvpatch.pins import (
    Pin,
    known_release,
    nearest_pin,
    pins_by_age,
    release_number,
)
from kvpatch.series import (
    Patch,
    Severity,
    all_names,
    fixed_upstream,
    name_of,
    named,
    read_series,
)


@dataclass(frozen=True)
class Fit:
    """How a series' code fits the unpatched tree, by context alone."""

    pin: Pin
    fitting: list[Patch]
    misfits: list[Patch]

    @property
    def brings(self) -> int:
        return len(wrong_output(self.fitting))

    @property
    def summary(self) -> str:
        lost = wrong_output(self.misfits)
        share = f"{self.brings} of its {self.brings + len(lost)} wrong-output fixes"
        return share + (f" (not {', '.join(lost)})" if lost else "")


def wrong_output(patches: Sequence[Patch]) -> list[str]:
    return [p.name for p in patches if p.severity is Severity.WRONG_OUTPUT]


def fit_of(tree: Install | Checkout, pin: Pin) -> Fit:
    series = read_series(pin)
    misfits = tree.survey_unpatched(pin, series).names(State.CONFLICTING)
    needed = [p for p in series if not tree.target.is_at_least(p.fixed_in)]
    return Fit(
        pin,
        [patch for patch in needed if patch.name not in misfits],
        [patch for patch in needed if patch.name in misfits],
    )


def best_fit(tree: Install | Checkout, only: Sequence[str] = ()) -> Fit:
    """Return the series that brings the most wrong-output fixes, and `only` too."""
    version, names = tree.target.version(), {name_of(name) for name in only}
    pins = pins_by_age()
    place = pins.index(nearest_pin(version))
    if known_release(version):
        # A build's version is that of its last tag, so its code is mostly newer.
        pins = [pins[place], *pins[place + 1 : place + 3], *pins[:place][-1:]]
    else:
        pins.reverse()

    def rank(fit: Fit) -> tuple[bool, bool, int, int, int]:
        series = [*fit.fitting, *fit.misfits]
        needed = names - fixed_upstream(fit.pin).keys() if names else names
        has = needed <= all_names(series)
        has = has and not any(patch in fit.misfits for patch in named(series, needed))
        own = fit.pin == tree.target.own_pin() and not wrong_output(fit.misfits)
        return has, own, fit.brings, -len(wrong_output(fit.misfits)), -len(fit.misfits)

    return max((fit_of(tree, pin) for pin in pins), key=rank)


def better_fit(tree: Install | Checkout, pin: Pin) -> Fit | None:
    """Return another series, if it brings more wrong-output fixes than this one."""
    now = fit_of(tree, pin)
    if not wrong_output(now.misfits):
        return None
    best = best_fit(tree)
    return best if best.brings > now.brings else None


def taken_as_fixed(version: str | None, pin: Pin) -> list[str]:
    """Return the wrong-output fixes that a newer release's series has no need of."""
    if not known_release(version):
        return []
    older = nearest_pin(version)
    if release_number(older.version) >= release_number(pin.version):
        return []
    names = all_names(read_series(pin))
    return wrong_output([p for p in read_series(older) if not p.names & names])
