"""Which series a command uses, and which would suit a vLLM that is no release."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvpatch import pins
from kvpatch.errors import Unsupported, note
from kvpatch.installer.checkout import Checkout
from kvpatch.installer.install import Install
from kvpatch.pins import Pin
from kvpatch.report import command_for
from kvpatch.series import (
    Patch,
    Severity,
    all_names,
    fixed_upstream,
    name_of,
    named,
    read_series,
)
from kvpatch.target import Target

Tree = Install | Checkout


def tree_of(target: Target) -> Tree:
    return Checkout(target) if target.is_checkout else Install(target)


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


def fit_of(tree: Tree, pin: Pin) -> Fit:
    misfits = tree.survey_unpatched(pin).reasons
    needed = [p for p in read_series(pin) if not tree.target.is_at_least(p.fixed_in)]
    return Fit(
        pin,
        [patch for patch in needed if patch.name not in misfits],
        [patch for patch in needed if patch.name in misfits],
    )


def best_fit(tree: Tree, only: Sequence[str] = ()) -> Fit:
    """Return the series that brings the most wrong-output fixes, and `only` too."""
    version, names = tree.target.version(), {name_of(name) for name in only}
    near = pins.pins_by_age()
    place = near.index(pins.nearest_pin(version))
    if pins.known_release(version):
        # A build's version is that of its last tag, so its code is mostly newer.
        near = [near[place], *near[place + 1 : place + 3], *near[:place][-1:]]
    else:
        near.reverse()

    def rank(fit: Fit) -> tuple[bool, bool, int, int, int]:
        series = [*fit.fitting, *fit.misfits]
        needed = names - fixed_upstream(fit.pin).keys() if names else names
        has = needed <= all_names(series)
        has = has and not any(patch in fit.misfits for patch in named(series, needed))
        own = fit.pin == tree.target.own_pin() and not wrong_output(fit.misfits)
        return has, own, fit.brings, -len(wrong_output(fit.misfits)), -len(fit.misfits)

    return max((fit_of(tree, pin) for pin in near), key=rank)


def better_fit(tree: Tree, pin: Pin) -> Fit | None:
    """Return another series, if it brings more wrong-output fixes than this one."""
    now = fit_of(tree, pin)
    if not wrong_output(now.misfits):
        return None
    best = best_fit(tree)
    return best if best.brings > now.brings else None


def taken_as_fixed(version: str | None, pin: Pin) -> list[str]:
    """Return the wrong-output fixes that a newer release's series has no need of."""
    older, every = pins.nearest_pin(version), pins.pins_by_age()
    if not pins.known_release(version) or every.index(older) >= every.index(pin):
        return []
    names = all_names(read_series(pin))
    return wrong_output([p for p in read_series(older) if not p.names & names])


def choose_pin(args: Namespace, verb: str, tree: Tree) -> Pin:
    if args.pin == "best":
        recorded = tree.recorded_pin() if verb == "revert" else None
        if not recorded:
            best = best_fit(tree, args.only)
            note(f"the series for {best.pin.version} fits best, with {best.summary}")
        args.pin = recorded or best.pin.version
    if version := args.pin or tree.recorded_pin():
        return pins.get_pin(version)
    if pin := tree.target.own_pin():
        return pin
    best = best_fit(tree, args.only)
    advice = (
        f"the series for {best.pin.version} fits best, with {best.summary}, "
        f"so run `{_again(args, verb, best.pin)}`"
    )
    if verb == "apply" and not best.fitting:
        known = " or ".join(pin.version for pin in pins.all_pins())
        advice = f"no patch fits it with any --pin, so install {known}"
    raise Unsupported(f"{tree.target.why_no_pin()}: {advice}")


def _again(args: Namespace, verb: str, pin: Pin) -> str:
    """Return this run's command for another series. `apply` takes what fits."""
    given: dict[str, Any] = {"pin": pin.version, "what_fits": verb == "apply"}
    given = vars(args) | given
    options = []
    for name in ("fixes", "only", "skip", "what_fits", "signoff", "force", "dry_run"):
        if value := given.get(name):
            options.append(f"--{name.replace('_', '-')}")
            options += [] if value is True else [",".join(value)]
    return command_for(Namespace(**given), verb, *options)


def better_series(args: Namespace, tree: Tree, pin: Pin) -> str | None:
    if args.only or not (fit := better_fit(tree, pin)):
        return None
    advice = f"`{_again(args, 'apply', fit.pin)}`"
    if isinstance(tree, Checkout) and tree.recorded_pin():
        advice = f"`{command_for(args, 'revert')}`, then {advice}"
    return f"series for {fit.pin.version} fits better, with {fit.summary}: run {advice}"
