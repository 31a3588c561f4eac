"""What each of the installer's commands does, and its report."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.files import locked
from kvpatch.installer import fitting
from kvpatch.installer.checkout import Checkout
from kvpatch.installer.choice import choose, still_carried
from kvpatch.installer.install import Install
from kvpatch.installer.outcome import Outcome
from kvpatch.installer.pinning import better_series, choose_pin
from kvpatch.installer.proposal import Proposal
from kvpatch.installer.survey import Misfit, State
from kvpatch.pins import Pin, Tier, all_pins, get_pin, nearest_pin
from kvpatch.report import Report, about, columns, command_for, title
from kvpatch.series import Patch, Severity, name_of, read_series, require_series
from kvpatch.target import Target, find_target

_FOR_THE_UNIT = {"swa-fine-hits", "attention-only-match-unit"}


@contextmanager
def _opened(args: Namespace) -> Iterator[tuple[Target, Install | Checkout]]:
    target = find_target(args.path, args.python)
    with locked(target.package):
        yield target, Checkout(target) if target.is_checkout else Install(target)


def _patches(pin: Pin, args: Namespace) -> tuple[list[Patch], list[Patch]]:
    """Return the pin's series, and the part of it that the options ask for."""
    series = require_series(pin)
    return series, choose(pin, series, args.only, args.fixes, args.skip)


def list_patches(args: Namespace) -> Report:
    pin = get_pin(args.pin)
    series = read_series(pin)
    scope = "fixes only" if pin.tier is Tier.FIXES else "fixes and features"
    lines = [f"Patches for vLLM {pin.version} ({scope}), in order:"]
    for patch in series:
        lines += ["", patch.name, f"    {patch.subject}"]
        if patch.severity:
            lines.append(f"    kind: {patch.kind}, severity: {patch.severity.value}")
        lines.append(f"    upstream: {patch.upstream_status or 'not stated'}")
        if patch.requires:
            lines.append(f"    requires: {', '.join(patch.requires)}")
        if patch.replaces:
            lines.append(f"    replaces: {', '.join(patch.replaces)}")
    patches = [
        {
            "name": patch.name,
            "subject": patch.subject,
            "description": patch.description,
            "upstream_status": patch.upstream_status,
            "kind": patch.kind,
            "severity": patch.severity,
            "requires": patch.requires,
            "replaces": patch.replaces,
            "file": str(patch.path),
        }
        for patch in series
    ]
    pins = [{"pin": other.version, "tier": other.tier.value} for other in all_pins()]
    lines += ["", "Releases, for --pin:"]
    lines += columns([("  ", other["pin"], other["tier"]) for other in pins])
    fields = {"pin": pin.version, "tier": pin.tier.value, "pins": pins}
    return Report(lines, fields | {"patches": patches})


def _apply(
    args: Namespace,
    tree: Install | Checkout,
    pin: Pin,
    series: Sequence[Patch],
    wanted: Sequence[Patch],
) -> Outcome:
    options = {"dry_run": args.dry_run, "what_fits": args.what_fits}
    if isinstance(tree, Checkout):
        return tree.apply(pin, series, wanted, signoff=args.signoff, **options)
    if args.signoff:
        raise KvpatchError(
            Exit.USAGE,
            f"{tree.root} is not a git checkout, so there is no commit to sign: "
            "leave out --signoff",
        )
    return tree.apply(pin, series, wanted, force=args.force, **options)


def apply(args: Namespace) -> Report:
    with _opened(args) as (target, tree):
        pin = choose_pin(args, "apply", tree)
        series, wanted = _patches(pin, args)
        try:
            outcome = _apply(args, tree, pin, series, wanted)
        except Misfit as error:
            if better := better_series(args, tree, pin):
                raise KvpatchError(error.code, f"{error}; but the {better}") from error
            raise
        better = None
        if outcome.left_out:
            better = better_series(args, type(tree)(target), pin)
    verb = "would apply" if args.dry_run else "applied"
    rows = [("already applied", name) for name in outcome.unchanged]
    rows += [(verb, name) for name in outcome.changed]
    rows += [(State.FIXED.value, name) for name in outcome.fixed_upstream]
    rows += [
        ("would take off" if args.dry_run else "took off", n) for n in outcome.taken_off
    ]
    # --only alone adds to what is there. The other two say what is not wanted.
    choosy = args.fixes or args.skip
    there = [patch for patch in series if patch.name in outcome.in_place]
    unwanted = [patch for patch in there if choosy and patch not in wanted]
    left_out = [patch for patch in series if patch.name in outcome.left_out]
    left_out.sort(key=lambda patch: [*Severity, None].index(patch.severity))
    cured = {*outcome.in_place, *outcome.fixed_upstream}
    missing = fitting.wrong_output([p for p in series if p.name not in cured])
    steps = _shortfall(target, pin, outcome, left_out, missing)
    steps += [f"The {better}."] if better else []
    steps += _next_steps(args, pin, outcome, unwanted)
    steps += [] if args.dry_run else _unit_advice(pin, series, outcome, unwanted)
    fields = {
        "pin": pin.version,
        "applied": outcome.changed,
        "already_applied": outcome.unchanged,
        "still_applied": [patch.name for patch in unwanted],
        "left_out": [
            {"name": p.name, "severity": p.severity, "detail": outcome.left_out[p.name]}
            for p in left_out
        ],
        "fixed_upstream": outcome.fixed_upstream,
        "missing_wrong_output_fixes": missing,
        "files_left_out": outcome.files_left_out,
        "taken_off": outcome.taken_off,
    }
    report = _outcome_report(target, outcome, args.dry_run, rows, fields)
    return replace(report, lines=[*report.lines, "", *steps])


def _shortfall(
    target: Target,
    pin: Pin,
    outcome: Outcome,
    left_out: Sequence[Patch],
    missing: Sequence[str],
) -> list[str]:
    """Say what the tree goes without, the worst first."""
    lines = []
    if left_out:
        rows = [
            (
                " ",
                p.severity.value if p.severity else "",
                p.name,
                outcome.left_out[p.name],
            )
            for p in left_out
        ]
        lines += ["Left out, the worst first:", *columns(rows), ""]
    if missing:
        lines.append(f"These fixes for wrong output are not on: {', '.join(missing)}.")
    if assumed := fitting.taken_as_fixed(target.version(), pin):
        lines.append(
            f"This vLLM is older than {pin.version}, whose series has no need of these "
            f"fixes for wrong output: {', '.join(assumed)}."
        )
    if files := outcome.files_left_out:
        tops = " and ".join(sorted({path.partition("/")[0] for path in files}))
        lines.append(
            f"Changes to {tops} were left out: this checkout lacks {len(files)} of "
            "their files, or has other text there. --json lists them."
        )
    return lines


def _next_steps(
    args: Namespace,
    pin: Pin,
    outcome: Outcome,
    unwanted: Sequence[Patch],
) -> list[str]:
    steps = []
    if unwanted:
        features = all(patch.kind == "feature" for patch in unwanted)
        names = ",".join(patch.name for patch in unwanted)
        steps.append(
            f"{'Features' if features else 'Patches that you left out'} are still on. "
            f"Take them off with `{command_for(args, 'revert', '--only', names)}`."
        )
    if args.dry_run:
        return [*steps, "Nothing was written. Leave out --dry-run to apply."]
    if outcome.files:
        steps.append("Restart vLLM to load the patches.")
    steps.append(f"`{command_for(args, 'check')}` shows which faults are gone.")
    return steps


def _unit_advice(
    pin: Pin, series: Sequence[Patch], outcome: Outcome, unwanted: Sequence[Patch]
) -> list[str]:
    """With a part of the fine hits, vLLM would refuse the unit for many a model."""
    if pin.tier is Tier.FIXES:
        full = " or ".join(p.version for p in all_pins() if p.tier is Tier.FULL)
        return [f"vLLM {pin.version} gets fixes only. The features need {full}."]
    on = set(outcome.in_place) - {patch.name for patch in unwanted}
    for_unit = {patch.name for patch in series if patch.names & _FOR_THE_UNIT}
    if not (for_unit and for_unit <= on):
        return []
    advice = ["For hits inside a block, serve with --prefix-match-unit."]
    if not (outcome.left_out or outcome.fixed_upstream):  # `advise` needs them all.
        advice.append("`kvpatch advise --help` shows how to find the best value.")
    return advice


def revert(args: Namespace) -> Report:
    only = args.only
    if only and args.force:
        raise KvpatchError(
            Exit.USAGE, "--force discards edits to every patched file: leave out --only"
        )
    with _opened(args) as (target, tree):
        if isinstance(tree, Install) and not only:
            outcome = tree.revert(dry_run=args.dry_run, force=args.force)
        else:
            pin = choose_pin(args, "revert", tree)
            series = read_series(pin)
            going = still_carried(pin, series, only)
            if only and not going:
                outcome = Outcome()
            elif isinstance(tree, Install):
                outcome = tree.revert_only(pin, series, going, dry_run=args.dry_run)
            else:
                outcome = tree.revert(pin, series, dry_run=args.dry_run, only=going)
    verb = "would revert" if args.dry_run else "reverted"
    rows = [(verb, name) for name in outcome.changed]
    why = "your own commit" if target.is_checkout else "came with vLLM"
    rows += [(f"kept ({why})", name) for name in outcome.unchanged]
    fields = {"reverted": outcome.changed, "kept": outcome.unchanged}
    return _outcome_report(target, outcome, args.dry_run, rows, fields)


def _outcome_report(
    target: Target,
    outcome: Outcome,
    dry_run: bool,
    rows: Sequence[Sequence[str]],
    fields: dict[str, Any],
) -> Report:
    count = len(outcome.files)
    summary = (
        f"{count} file{'s' * (count != 1)} {'would change' if dry_run else 'changed'}"
    )
    return Report(
        [title(target), *columns(rows), summary],
        {**about(target), **fields, "files": outcome.files, "dry_run": dry_run},
    )


def propose(args: Namespace) -> Report:
    target = find_target(args.path, args.python)
    if not target.is_checkout:
        raise KvpatchError(
            Exit.USAGE, f"{target.root} is not a git checkout: give your fork's PATH"
        )
    pin = get_pin(args.pin) if args.pin else nearest_pin(target.version())
    series = require_series(pin)
    wanted = choose(pin, series, [args.name], fixes=False, skip=())
    branch = args.branch or name_of(args.name)
    with locked(target.package):
        outcome = Proposal(target).start(branch, pin, series, wanted, args.signoff)
    rows = [("already there", name) for name in outcome.unchanged]
    rows += [(State.FIXED.value, name) for name in outcome.fixed_upstream]
    rows += [("committed", name) for name in outcome.changed]
    rows += [("left out", path) for path in outcome.files_left_out]
    end = "This vLLM needs no such change, so there is no branch."
    if outcome.changed:
        end = f"You are on the branch {branch}. Review and test it before you send it."
    fields = {
        "pin": pin.version,
        "branch": branch if outcome.changed else None,
        "committed": outcome.changed,
        "files_left_out": outcome.files_left_out,
    }
    return Report([title(target), *columns(rows), end], about(target) | fields)


def status(args: Namespace) -> Report:
    with _opened(args) as (target, tree):
        pin = choose_pin(args, "status", tree)
        verdicts = tree.status(pin, *_patches(pin, args)).verdicts
    if tree.interrupted:
        revert = command_for(args, "revert")
        note(f"a run was cut short: run it again, or undo it with `{revert}`")
    rows = [(v.state.value, v.patch.name, v.detail) for v in verdicts]
    fields = {
        "pin": pin.version,
        "interrupted": tree.interrupted,
        "patches": [{"name": n, "state": s, "detail": d} for s, n, d in rows],
    }
    complete = all(verdict.state is State.APPLIED for verdict in verdicts)
    return Report(
        [f"{title(target)}, series {pin.version}", *columns(rows)],
        about(target) | fields,
        Exit.OK if complete else Exit.DIFFERS,
    )
