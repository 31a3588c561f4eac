"""The `check` command and its report."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.installer.checkout import Checkout
from kvpatch.installer.install import Install
from kvpatch.pins import Pin, get_pin
from kvpatch.prober import verdict
from kvpatch.prober.check import Finding, run_probes, select_probes
from kvpatch.probes.registry import Kind, Probe, Result
from kvpatch.report import Report, about, columns, command_for, title
from kvpatch.series import Severity
from kvpatch.target import Target, find_target


def check(args: Namespace) -> Report:
    target = find_target(args.path, args.python)
    probes = select_probes(args.only)
    note(f"running {len(probes)} probes with {target.python}")
    return check_report(args, target, run_probes(target, probes, args.timeout))


def _series_for(target: Target) -> Pin:
    """Prefer the series that is applied, which a cure must not swap for another."""
    with suppress(KvpatchError, OSError):  # `apply` reports a damaged record.
        tree = Checkout(target) if target.is_checkout else Install(target)
        if version := tree.recorded_pin():
            return get_pin(version)
    return verdict.nearest_pin(target.version())


def _cure(
    args: Namespace, target: Target, pin: Pin, faults: Sequence[Probe]
) -> tuple[str | None, list[str]]:
    """Return the command that cures the faults, and the lines that give it."""
    cured, options = verdict.cure_options(pin, faults)
    try:
        target.pin()
    except KvpatchError:
        options += ["--pin", pin.version]
    command = command_for(args, "apply", *options) if cured else None
    share = "them" if cured == faults else f"{len(cured)} of the {len(faults)}"
    lines = [f"To cure {share}: {command}"] if command else []
    if left := [probe.name for probe in faults if probe not in cured]:
        lines.append(f"The series for {pin.version} doesn't cure: {', '.join(left)}")
    return command, lines


def _unknown_lines(target: Target, findings: Sequence[Finding]) -> list[str]:
    shared = verdict.shared_obstacles(findings)
    lines = []
    for why, count in shared.items():
        lines.append(f"{count} of {len(findings)} probes could not run: {why}")
    if any(map(verdict.is_missing_module, shared)):
        lines.append(
            f"Install vLLM's dependencies for {target.python}, "
            "or name an interpreter that has them with --python."
        )
    unknown = sum(finding.result is Result.UNKNOWN for finding in findings)
    if rest := unknown - sum(shared.values()):
        lines.append(f"{rest} of {len(findings)} probes could not run; see below.")
    return lines


def _detail_lines(findings: Sequence[Finding]) -> list[str]:
    shared = verdict.shared_obstacles(findings)
    lines = []
    rows = columns(
        [(f.probe.kind.value, f.result.value, f.probe.name) for f in findings]
    )
    for row, finding in zip(rows, findings, strict=True):
        lines.append(row)
        if finding.result is Result.UNKNOWN:
            if verdict.obstacle(finding) not in shared:
                lines.append(f"    {finding.detail}")
        elif not finding.as_patched:
            lines.append(f"    {finding.probe.summary}")
            lines.append(f"    seen: {finding.detail}")
            lines.append(f"    patch: {', '.join(finding.probe.patches)}")
    return lines


def check_report(
    args: Namespace, target: Target, findings: Sequence[Finding]
) -> Report:
    """Lead with a verdict, then give each finding, the worst first."""
    pin = _series_for(target)
    severities = verdict.severities_near(pin)
    faults = verdict.faults_in(findings)
    cure, cure_lines = _cure(args, target, pin, faults)
    summary = verdict.harm_lines(faults, severities) + cure_lines
    summary += _unknown_lines(target, findings)
    summary = summary or ["No fault found."]

    def rank(finding: Finding) -> tuple[Kind, bool, int]:
        severity = verdict.severity_of(finding.probe, severities)
        return finding.probe.kind, finding.as_patched, [*Severity, None].index(severity)

    lines = [title(target), *summary, "", *_detail_lines(sorted(findings, key=rank))]
    code = Exit.OK
    if faults:
        code = Exit.DIFFERS
    elif any(finding.result is Result.UNKNOWN for finding in findings):
        code = Exit.UNKNOWN
    probed = [
        {
            "name": finding.probe.name,
            "kind": finding.probe.kind.value,
            "result": finding.result.value,
            "severity": verdict.severity_of(finding.probe, severities),
            "summary": finding.probe.summary,
            "detail": finding.detail,
            "patches": list(finding.probe.patches),
        }
        for finding in findings
    ]
    fields = {"verdict": summary, "cure": cure, "probes": probed}
    return Report(lines, about(target) | fields, code)
