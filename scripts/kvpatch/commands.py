"""What each command does, and the report that it prints."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from kvpatch.check import needless_patches, run_probes, select_probes
from kvpatch.checkout import Checkout
from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.fetch import sdist_path
from kvpatch.files import locked
from kvpatch.install import Install
from kvpatch.outcome import Outcome
from kvpatch.pins import Pin, get_pin
from kvpatch.probes.registry import Kind, Result
from kvpatch.rebase import rebase_series, start_pin
from kvpatch.series import Patch, read_series, with_requirements
from kvpatch.survey import State
from kvpatch.target import Target, find_target
from kvpatch.work import export_series, import_series


@dataclass(frozen=True)
class Report:
    lines: list[str]
    fields: dict[str, Any] = field(default_factory=dict)
    """What --json prints instead of the lines."""
    code: Exit = Exit.OK


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _about(target: Target) -> dict[str, Any]:
    return {
        "path": str(target.root),
        "kind": "checkout" if target.is_checkout else "install",
        "version": target.version(),
    }


def _title(target: Target) -> str:
    place = "the git checkout " if target.is_checkout else ""
    return f"vLLM {target.version() or '(version unknown)'} in {place}{target.root}"


@contextmanager
def _opened(args: Namespace) -> Iterator[tuple[Target, Install | Checkout]]:
    target = find_target(args.path, args.python)
    with locked(target.package):
        yield target, Checkout(target) if target.is_checkout else Install(target)


def _pin(args: Namespace, target: Target, tree: Install | Checkout) -> Pin:
    version = args.pin or tree.recorded_pin()
    return get_pin(version) if version else target.pin()


def _patches(pin: Pin, only: Sequence[str]) -> tuple[list[Patch], list[Patch]]:
    """Return the pin's series, and the part of it that --only asks for."""
    series = read_series(pin)
    if not series:
        raise KvpatchError(
            Exit.BAD_SERIES,
            f"{pin.folder / 'series'} lists no patch: use another --pin, "
            "or `kvpatch export` this one",
        )
    return series, with_requirements(series, only) if only else series


def list_patches(args: Namespace) -> Report:
    pin = get_pin(args.pin)
    series = read_series(pin)
    lines = [f"Patches for vLLM {pin.version}, in order:"]
    for patch in series:
        lines += ["", patch.name, f"    {patch.subject}"]
        if patch.severity:
            lines.append(f"    severity: {patch.severity.value}")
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
    return Report(lines, {"pin": pin.version, "patches": patches})


def apply(args: Namespace) -> Report:
    with _opened(args) as (target, tree):
        pin = _pin(args, target, tree)
        series, wanted = _patches(pin, args.only)
        if isinstance(tree, Checkout):
            outcome = tree.apply(
                pin, series, wanted, dry_run=args.dry_run, signoff=args.signoff
            )
        elif args.signoff:
            raise KvpatchError(
                Exit.USAGE,
                f"{target.root} is not a git checkout, so there is no commit to sign: "
                "leave out --signoff",
            )
        else:
            outcome = tree.apply(
                pin, series, wanted, dry_run=args.dry_run, force=args.force
            )
    verb = "would apply" if args.dry_run else "applied"
    rows = [("already applied", name) for name in outcome.unchanged]
    rows += [(verb, name) for name in outcome.changed]
    fields = {
        "pin": pin.version,
        "applied": outcome.changed,
        "already_applied": outcome.unchanged,
    }
    return _outcome_report(target, outcome, args.dry_run, rows, fields)


def revert(args: Namespace) -> Report:
    with _opened(args) as (target, tree):
        if isinstance(tree, Checkout):
            pin = _pin(args, target, tree)
            outcome = tree.revert(pin, read_series(pin), dry_run=args.dry_run)
        else:
            outcome = tree.revert(dry_run=args.dry_run, force=args.force)
    verb = "would revert" if args.dry_run else "reverted"
    rows = [(verb, name) for name in outcome.changed]
    rows += [("kept (your own commit)", name) for name in outcome.unchanged]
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
        [_title(target), *_columns(rows), summary],
        {**_about(target), **fields, "files": outcome.files, "dry_run": dry_run},
    )


def status(args: Namespace) -> Report:
    with _opened(args) as (target, tree):
        pin = _pin(args, target, tree)
        verdicts = tree.status(pin, *_patches(pin, args.only)).verdicts
    if tree.interrupted:
        note("a run was cut short: `kvpatch apply` or `kvpatch revert` puts it right")
    rows = [(v.state.value, v.patch.name, v.detail) for v in verdicts]
    fields = {
        "pin": pin.version,
        "interrupted": tree.interrupted,
        "patches": [{"name": n, "state": s, "detail": d} for s, n, d in rows],
    }
    complete = all(verdict.state is State.APPLIED for verdict in verdicts)
    return Report(
        [f"{_title(target)}, series {pin.version}", *_columns(rows)],
        _about(target) | fields,
        Exit.OK if complete else Exit.DIFFERS,
    )


def check(args: Namespace) -> Report:
    target = find_target(args.path, args.python)
    probes = select_probes(args.only)
    note(f"running {len(probes)} probes with {target.python}")
    findings = run_probes(target, probes, args.timeout)
    lines = [_title(target)]
    rows = _columns(
        [(f.probe.kind.value, f.result.value, f.probe.name) for f in findings]
    )
    for row, finding in zip(rows, findings, strict=True):
        lines.append(row)
        if finding.result is Result.UNKNOWN:
            lines.append(f"    {finding.detail}")
        elif not finding.as_patched:
            lines.append(f"    {finding.probe.summary}")
            lines.append(f"    seen: {finding.detail}")
            lines.append(f"    patch: {', '.join(finding.probe.patches)}")
    faults = [f.result for f in findings if f.probe.kind is Kind.FAULT]
    code = Exit.OK
    if Result.PRESENT in faults:
        code = Exit.DIFFERS
    elif any(finding.result is Result.UNKNOWN for finding in findings):
        code = Exit.UNKNOWN
    probed = [
        {
            "name": finding.probe.name,
            "kind": finding.probe.kind.value,
            "result": finding.result.value,
            "summary": finding.probe.summary,
            "detail": finding.detail,
            "patches": list(finding.probe.patches),
        }
        for finding in findings
    ]
    return Report(lines, _about(target) | {"probes": probed}, code)


def fetch(args: Namespace) -> Report:
    return Report([str(sdist_path(get_pin(args.pin)))])


def import_(args: Namespace) -> Report:
    return Report([str(import_series(get_pin(args.pin), force=args.force))])


def export(args: Namespace) -> Report:
    changed = export_series(get_pin(args.pin), check=args.check, force=args.force)
    if changed and args.check:
        note("these files differ from an export: run `kvpatch export`")
    code = Exit.DIFFERS if changed and args.check else Exit.OK
    return Report([str(path) for path in changed], code=code)


def rebase(args: Namespace) -> Report:
    old = get_pin(args.pin)
    names = [patch.name for patch in _patches(old, ())[0]]
    new = start_pin(old, args.version, args.sha256)
    tree = new.work_tree
    note(f"running the probes on stock {new.version}")
    findings = run_probes(find_target(tree, args.python), select_probes(()))
    needless = [name for name in names if name in needless_patches(findings)]
    judged = {
        name
        for finding in findings
        if finding.result is not Result.UNKNOWN and not finding.as_patched
        for name in finding.probe.patches
    }
    unknown = [name for name in names if name not in {*needless, *judged}]
    result = rebase_series(old, new)

    rows = [("no longer needed", name) for name in needless]
    rows += [("check can't tell", name) for name in unknown]
    rows += [("dropped (already upstream)", name) for name in result.dropped]
    lines = _columns(rows)
    if result.stopped_at:
        lines += [
            f"{result.stopped_at} conflicts in {', '.join(result.conflicts)}.",
            f"In {tree}, resolve it and run `git rebase --continue` (or --skip).",
            f"Then run `kvpatch export --pin {new.version}`.",
        ]
    else:
        export_series(new)
        lines.append(f"Wrote {new.folder}.")
    fields = {
        "pin": new.version,
        "path": str(tree),
        "no_longer_needed": needless,
        "unknown": unknown,
        "dropped": result.dropped,
        "stopped_at": result.stopped_at,
        "conflicts": result.conflicts,
    }
    return Report(lines, fields, Exit.CONFLICT if result.stopped_at else Exit.OK)
