"""The `check` command and its report."""

from argparse import Namespace

from kvpatch.errors import Exit, note
from kvpatch.prober.check import run_probes, select_probes
from kvpatch.probes.registry import Kind, Result
from kvpatch.report import Report, about, columns, title
from kvpatch.target import find_target


def check(args: Namespace) -> Report:
    target = find_target(args.path, args.python)
    probes = select_probes(args.only)
    note(f"running {len(probes)} probes with {target.python}")
    findings = run_probes(target, probes, args.timeout)
    lines = [title(target)]
    rows = columns(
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
    return Report(lines, about(target) | {"probes": probed}, code)
