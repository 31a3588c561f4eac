"""The command that cures the faults that `check` found, tried on the tree first."""

from argparse import Namespace
from collections.abc import Sequence

from kvpatch.check.probes.registry import Probe
from kvpatch.errors import KvpatchError
from kvpatch.installer import fitting
from kvpatch.pins import Pin, get_pin, nearest_pin
from kvpatch.report import command_for
from kvpatch.series import Patch, all_names, named, read_series
from kvpatch.target import Target


def advise(
    args: Namespace, target: Target, faults: Sequence[Probe]
) -> tuple[Pin, str | None, list[str]]:
    """Return the tree's series, the cure if there is one, and the lines to print."""
    pin = target.own_pin() or nearest_pin(target.version())
    try:
        tree = fitting.tree_of(target)
        # The series that is applied comes first: a cure must not swap it for another.
        if recorded := tree.recorded_pin():
            pin = get_pin(recorded)
        elif faults and not target.own_pin():
            pin = fitting.best_fit(tree).pin
        return (pin, *_lines(args, tree, pin, faults)) if faults else (pin, None, [])
    except (KvpatchError, OSError) as error:  # The findings stand without a cure.
        return pin, None, [f"No cure could be tried: {error}"] if faults else []


def curing(series: Sequence[Patch], probe: Probe) -> list[Patch]:
    """Of the patches that replace a name, the fixes are the cure if there are any."""
    if not all_names(series).issuperset(probe.patches):
        return []
    heirs = [named(series, [name]) for name in probe.patches]
    return [p for its in heirs for p in [h for h in its if h.kind == "fix"] or its]


def _lines(
    args: Namespace, tree: fitting.Tree, pin: Pin, faults: Sequence[Probe]
) -> tuple[str | None, list[str]]:
    series, revert = read_series(pin), command_for(args, "revert")
    foreseen = tree.foresee(pin)
    plan = foreseen or tree.survey_unpatched(pin)
    misfits = plan.reasons.keys()
    cured, features = [], set()
    for probe in faults:
        patches = curing(series, probe)
        names = {patch.name for patch in patches}
        if not (plan.certain and names & misfits) and not names.issubset(plan.found):
            cured.append(probe)
            features |= {patch.name for patch in patches if patch.kind == "feature"}
    only = ",".join(patch.name for patch in series if patch.name in features)
    options = ["--fixes", *(["--only", only] if only else [])]
    if misfits or not foreseen or any(v.without for v in plan.verdicts):
        options.append("--what-fits")
    if pin != tree.target.own_pin():
        options += ["--pin", pin.version]
    command = command_for(args, "apply", *options) if cured else None

    lines = []
    if command and not foreseen:
        command = f"{revert} && {command}"
    if command:
        share = "them" if cured == faults else f"{len(cured)} of the {len(faults)}"
        lines.append(f"To cure {share}: {command}")
    if left := [probe.name for probe in faults if probe not in cured]:
        lines.append(f"The series for {pin.version} doesn't cure: {', '.join(left)}")
    if left and misfits and (fit := fitting.better_fit(tree, pin)):
        swap = ["--fixes", "--what-fits", "--pin", fit.pin.version]
        lines.append(
            f"The series for {fit.pin.version} fits better, with {fit.summary}: "
            f"run `{revert}`, then `{command_for(args, 'apply', *swap)}`"
        )
    return command, lines
