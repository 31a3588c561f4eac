"""Which series a command uses, and the command to advise when another would do."""

from argparse import Namespace
from typing import Any

from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.installer import fitting
from kvpatch.installer.checkout import Checkout
from kvpatch.installer.install import Install
from kvpatch.pins import Pin, all_pins, get_pin
from kvpatch.report import command_for


def choose_pin(args: Namespace, verb: str, tree: Install | Checkout) -> Pin:
    only = args.only
    if args.pin == "best":
        recorded = tree.recorded_pin() if verb == "revert" else None
        if not recorded:
            best = fitting.best_fit(tree, only)
            note(f"the series for {best.pin.version} fits best, with {best.summary}")
        args.pin = recorded or best.pin.version
    if version := args.pin or tree.recorded_pin():
        return get_pin(version)
    if pin := tree.target.own_pin():
        return pin
    best = fitting.best_fit(tree, only)
    advice = (
        f"the series for {best.pin.version} fits best, with {best.summary}, "
        f"so run `{_again(args, verb, best.pin)}`"
    )
    if verb == "apply" and not best.fitting:
        known = " or ".join(pin.version for pin in all_pins())
        advice = f"no patch fits it with any --pin, so install {known}"
    raise KvpatchError(Exit.UNSUPPORTED, f"{tree.target.why_no_pin()}: {advice}")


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


def better_series(args: Namespace, tree: Install | Checkout, pin: Pin) -> str | None:
    if args.only or not (fit := fitting.better_fit(tree, pin)):
        return None
    advice = f"`{_again(args, 'apply', fit.pin)}`"
    if isinstance(tree, Checkout) and tree.recorded_pin():
        advice = f"`{command_for(args, 'revert')}`, then {advice}"
    return f"series for {fit.pin.version} fits better, with {fit.summary}: run {advice}"
