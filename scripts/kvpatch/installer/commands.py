"""The installer's commands, from their options to their reports."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from kvpatch.command import Command
from kvpatch.errors import Exit, UsageError, note
from kvpatch.files import locked
from kvpatch.installer import fitting
from kvpatch.installer.checkout import Checkout
from kvpatch.installer.choice import choose, still_carried
from kvpatch.installer.fitting import Tree, better_series, choose_pin, tree_of
from kvpatch.installer.install import Install
from kvpatch.installer.survey import Misfit, Outcome, State
from kvpatch.pins import Pin, Tier, all_pins, get_pin, nearest_pin
from kvpatch.report import Report, columns, command_for, counted
from kvpatch.series import Patch, name_of, read_series
from kvpatch.target import Target, find_target

_LISTED = (
    *("name", "subject", "description", "upstream_status"),
    *("kind", "severity", "requires", "replaces"),
)
_FOR_THE_UNIT = {"swa-fine-hits", "attention-only-match-unit"}
_PIN_OR_BEST = (
    "use the series for this release, or `best` for the one that brings the most "
    "wrong-output fixes (default: from vLLM's version)"
)


def _add_choice(command: Command) -> None:
    command.target()
    command.pin(_PIN_OR_BEST)
    command.names("--only", "only this patch and those that it requires")
    command.flag("--fixes", "every fix, and no feature but those of --only")
    command.names("--skip", "not this patch, nor those that require it")


def declare(parser: Command) -> None:
    command = parser.add("list", list_patches)
    command.pin()

    command = parser.add("apply", apply)
    _add_choice(command)
    command.flag("--what-fits", "leave out what conflicts, and list it by severity")
    command.flag("--dry-run", "check everything and write nothing")
    command.flag("--signoff", "checkout: add your Signed-off-by to each commit")
    command.flag("--force", "install: patch files that were edited since installing")

    command = parser.add("status", status)
    _add_choice(command)

    command = parser.add("revert", revert)
    command.target()
    command.pin(_PIN_OR_BEST)
    command.names("--only", "only this patch, which none that stays may require")
    command.flag("--dry-run", "check everything and write nothing")
    command.flag("--force", "install: discard edits made to patched files")

    command = parser.add("propose", propose)
    command.value("name", "NAME", "the patch")
    command.target()
    command.pin("use the series for this release (default: the nearest to the fork)")
    command.value("--branch", "BRANCH", "the new branch (default: NAME)")
    command.flag("--signoff", "add your Signed-off-by to each commit")


@contextmanager
def _opened(args: Namespace) -> Iterator[tuple[Target, Tree]]:
    target = find_target(args.path, args.python)
    with locked(target.package):
        yield target, tree_of(target)


def list_patches(args: Namespace) -> Report:
    """List the patches of a pin.

    Shows what each does, its severity, its upstream status and what it requires.
    """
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
        {name: getattr(patch, name) for name in _LISTED} | {"file": str(patch.path)}
        for patch in series
    ]
    pins = [{"pin": other.version, "tier": other.tier.value} for other in all_pins()]
    lines += ["", "Releases, for --pin:"]
    lines += columns([("  ", other["pin"], other["tier"]) for other in pins])
    fields = {"pin": pin.version, "tier": pin.tier.value, "pins": pins}
    return Report(lines, fields | {"patches": patches})


def apply(args: Namespace) -> Report:
    """Patch an installed vLLM or a git checkout.

    In an install only vllm/ changes. A checkout gets one commit a patch, with tests and
    docs, merged three-way if it has drifted. Without --what-fits, every patch goes in
    or nothing changes, and a second run changes nothing.
    """
    with _opened(args) as (target, tree):
        pin = choose_pin(args, "apply", tree)
        series, wanted = read_series(pin), choose(pin, args.only, args.fixes, args.skip)
        try:
            outcome = tree.apply(pin, wanted, args)
        except Misfit as error:
            if better := better_series(args, tree, pin):
                raise Misfit(f"{error}; but the {better}") from error
            raise
        better = better_series(args, tree_of(target), pin) if outcome.left_out else None
    rows = _rows(
        ("already applied", outcome.unchanged),
        ("would apply" if args.dry_run else "applied", outcome.changed),
        (State.FIXED.value, outcome.fixed_upstream),
        ("would take off" if args.dry_run else "took off", outcome.taken_off),
    )
    # --only alone adds to what is there. The other two say what is not wanted.
    choosy = args.fixes or args.skip
    there = [patch for patch in series if patch.name in outcome.in_place]
    unwanted = [patch for patch in there if choosy and patch not in wanted]
    left_out = [
        {"name": p.name, "severity": p.severity, "detail": outcome.left_out[p.name]}
        for p in sorted(series, key=Patch.rank)
        if p.name in outcome.left_out
    ]
    cured = {*outcome.in_place, *outcome.fixed_upstream}
    missing = fitting.wrong_output([p for p in series if p.name not in cured])
    fields = {
        "pin": pin.version,
        "applied": outcome.changed,
        "already_applied": outcome.unchanged,
        "still_applied": [patch.name for patch in unwanted],
        "left_out": left_out,
        "fixed_upstream": outcome.fixed_upstream,
        "missing_wrong_output_fixes": missing,
        "files_left_out": outcome.files_left_out,
        "taken_off": outcome.taken_off,
    }
    steps = _shortfall(target, pin, fields)
    steps += [f"The {better}."] if better else []
    steps += _next_steps(args, outcome, unwanted)
    steps += [] if args.dry_run else _unit_advice(pin, series, outcome, unwanted)
    report = _outcome_report(target, outcome, args.dry_run, rows, fields)
    return replace(report, lines=[*report.lines, "", *steps])


def _rows(*groups: tuple[str, list[str]]) -> list[tuple[str, str]]:
    return [(label, name) for label, names in groups for name in names]


def _shortfall(target: Target, pin: Pin, fields: dict[str, Any]) -> list[str]:
    """Say what the tree goes without, the worst first."""
    lines = []
    if left_out := fields["left_out"]:
        rows = [(" ", x["severity"] or "", x["name"], x["detail"]) for x in left_out]
        lines += ["Left out, the worst first:", *columns(rows), ""]
    if missing := fields["missing_wrong_output_fixes"]:
        lines.append(f"These fixes for wrong output are not on: {', '.join(missing)}.")
    if assumed := fitting.taken_as_fixed(target.version(), pin):
        lines.append(
            f"This vLLM is older than {pin.version}, whose series has no need of these "
            f"fixes for wrong output: {', '.join(assumed)}."
        )
    if files := fields["files_left_out"]:
        tops = " and ".join(sorted({path.partition("/")[0] for path in files}))
        lines.append(
            f"Changes to {tops} were left out: this checkout lacks {len(files)} of "
            "their files, or has other text there. --json lists them."
        )
    return lines


def _next_steps(args: Namespace, outcome: Outcome, unwanted: list[Patch]) -> list[str]:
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
    """Undo apply.

    An install gets its exact bytes back. A checkout loses the commits that apply made
    if they are on top and not pushed, and otherwise gains commits that revert them.
    Your own commits always stay.
    """
    only = args.only
    if only and args.force:
        raise UsageError(
            "--force discards edits to every patched file: leave out --only"
        )
    with _opened(args) as (target, tree):
        if isinstance(tree, Install) and not only:
            outcome = tree.revert(dry_run=args.dry_run, force=args.force)
        else:
            pin = choose_pin(args, "revert", tree)
            going = still_carried(pin, only)
            if only and not going:
                outcome = Outcome()
            elif isinstance(tree, Install):
                outcome = tree.revert_only(pin, going, args.dry_run)
            else:
                outcome = tree.revert(pin, going, args.dry_run)
    verb = "would revert" if args.dry_run else "reverted"
    why = "your own commit" if target.is_checkout else "came with vLLM"
    rows = _rows((verb, outcome.changed), (f"kept ({why})", outcome.unchanged))
    fields = {"reverted": outcome.changed, "kept": outcome.unchanged}
    return _outcome_report(target, outcome, args.dry_run, rows, fields)


def _outcome_report(
    target: Target,
    outcome: Outcome,
    dry_run: bool,
    rows: Sequence[Sequence[str]],
    fields: dict[str, Any],
) -> Report:
    verb = "would change" if dry_run else "changed"
    summary = f"{counted(len(outcome.files), 'file')} {verb}"
    return Report(
        [target.title(), *columns(rows), summary],
        {**target.fields(), **fields, "files": outcome.files, "dry_run": dry_run},
    )


def propose(args: Namespace) -> Report:
    """Put a patch on a new branch of your fork, for a pull request.

    The branch starts at HEAD, and gets the patch and those that it requires. You are
    their author, and their messages lose this project's trailers.
    """
    with _opened(args) as (target, tree):
        if not isinstance(tree, Checkout):
            raise UsageError(
                f"{tree.root} is not a git checkout: give your fork's PATH"
            )
        pin = get_pin(args.pin) if args.pin else nearest_pin(target.version())
        wanted = choose(pin, [args.name], fixes=False, skip=())
        branch = args.branch or name_of(args.name)
        outcome = tree.propose(branch, pin, wanted, args.signoff)
    rows = _rows(
        ("already there", outcome.unchanged),
        (State.FIXED.value, outcome.fixed_upstream),
        ("committed", outcome.changed),
        ("left out", outcome.files_left_out),
    )
    end = "This vLLM needs no such change, so there is no branch."
    if outcome.changed:
        end = f"You are on the branch {branch}. Review and test it before you send it."
    fields = {
        "pin": pin.version,
        "branch": branch if outcome.changed else None,
        "committed": outcome.changed,
        "files_left_out": outcome.files_left_out,
    }
    return Report([target.title(), *columns(rows), end], target.fields() | fields)


def status(args: Namespace) -> Report:
    """Say whether each patch is applied, absent or conflicting.

    Judges by the files' content. Exits 0 only if every patch is applied.
    """
    with _opened(args) as (target, tree):
        pin = choose_pin(args, "status", tree)
        wanted = choose(pin, args.only, args.fixes, args.skip)
        verdicts = tree.status(pin, wanted).verdicts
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
        [f"{target.title()}, series {pin.version}", *columns(rows)],
        target.fields() | fields,
        Exit.OK if complete else Exit.DIFFERS,
    )
