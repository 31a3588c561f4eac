"""The `check` command and its report."""

from argparse import Namespace
from collections.abc import Sequence

from kvpatch.check import cures, scheduler, verdict
from kvpatch.check.probes.registry import Kind, Result
from kvpatch.check.run import Finding, run_probes, select_probes
from kvpatch.errors import Exit, note
from kvpatch.report import Report, about, columns, title
from kvpatch.series import Severity
from kvpatch.target import Target, find_target


def check(args: Namespace) -> Report:
    target = find_target(args.path, args.python)
    probes = select_probes(args.only)
    note(f"running {len(probes)} probes with {target.python}")
    scheduler_cls = getattr(args, "scheduler_cls", None)
    return check_report(
        args, target, run_probes(target, probes, args.timeout, scheduler_cls)
    )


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
    faults = verdict.faults_in(findings)
    pin, cure, cure_lines = cures.advise(args, target, faults)
    severities = verdict.severities_near(pin)
    summary = verdict.harm_lines(faults, severities) + cure_lines
    summary += _unknown_lines(target, findings)
    summary = summary or ["No fault found."]
    scheduler_cls = getattr(args, "scheduler_cls", None)
    summary += scheduler.lines(target, scheduler_cls)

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
    fields = {
        "verdict": summary,
        "cure": cure,
        "scheduler_cls": scheduler_cls,
        "probes": probed,
    }
    return Report(lines, about(target) | fields, code)
