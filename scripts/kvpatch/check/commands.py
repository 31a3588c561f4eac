"""The `check` command and its report."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kvpatch.advise.commands import named_model
from kvpatch.check import cures, model, scheduler, verdict
from kvpatch.check.probes.registry import Probe, Result
from kvpatch.check.run import TIMEOUT_SECONDS, Finding, run_probes, select_probes
from kvpatch.command import Command
from kvpatch.errors import Exit, UsageError, note
from kvpatch.report import Report, columns
from kvpatch.series import Severity
from kvpatch.target import Target, find_target


def declare(parser: Command) -> None:
    command = parser.add("check", check)
    command.target()
    command.names("--only", "only this probe, or the probes of this patch")
    text = "give up after this long"
    command.value("--timeout", "SECONDS", text, float, default=TIMEOUT_SECONDS)
    command.usage = "%(prog)s [PATH | MODEL] [options] [-- flags of vllm serve]"
    command.set_defaults(serve_flags=None)
    command.value(
        "--vllm",
        "PATH",
        "the PATH, when a MODEL stands in its place: a folder, a config.json or "
        "a name on the hub. Faults that it can't reach with its flags are set aside",
        Path,
    )
    command.value(
        "--scheduler-cls",
        "MODULE.CLASS",
        "probe this scheduler, such as a platform plugin's, instead of vLLM's "
        "(default: the one in the flags of vllm serve)",
    )


def check(args: Namespace) -> Report:
    """Find which of the series' faults and features a vLLM has.

    Runs short probes in vLLM's interpreter, on any release or fork, with no GPU, model
    or network. A probe that can't run says unknown.
    """
    probes = select_probes(args.only)
    if model.is_named(args):
        return _check_model(args, probes)
    args.path = args.path or args.vllm
    target = find_target(args.path, args.python)
    return _report(args, target, _probe(args, target, probes))


def _check_model(args: Namespace, probes: Sequence[Probe]) -> Report:
    if args.path is None:
        raise UsageError("the flags of vllm serve need a MODEL before --")
    name, flags, args.path = str(args.path), args.serve_flags or [], args.vllm
    args.scheduler_cls = args.scheduler_cls or scheduler.in_flags(flags)
    # Both interpreters spend most of their time on importing vLLM, so they overlap.
    with named_model(name, flags, "gpu") as named, ThreadPoolExecutor(1) as beside:
        target = find_target(args.path, args.python)
        note(f"building {name} with {target.python}")
        building = beside.submit(model.build, name, named, target)
        findings = _probe(args, target, probes)
        served = building.result()
    if served.scheduler_cls and not args.scheduler_cls:  # From the file of --config.
        args.scheduler_cls = served.scheduler_cls
        findings = _probe(args, target, probes)
    return _report(args, target, findings, served)


def _probe(args: Namespace, target: Target, probes: Sequence[Probe]) -> list[Finding]:
    note(f"running {len(probes)} probes with {target.python}")
    return run_probes(target, probes, args.timeout, args.scheduler_cls)


def _report(
    args: Namespace,
    target: Target,
    everything: Sequence[Finding],
    served: model.Served | None = None,
) -> Report:
    """Lead with a verdict, then give each finding, the worst first."""
    aside = _set_aside(everything, served) if served else {}
    findings = [f for f in everything if f.probe.name not in aside]
    faults = verdict.faults_in(findings)
    pin, cure, cure_lines = cures.advise(args, target, faults)
    patches = verdict.patches_near(pin)
    harm = verdict.harm_lines(faults, patches) + cure_lines
    # A tree that defeats most probes is unlike any that the rest were written for.
    is_blind = verdict.is_blind(everything)
    if is_blind:
        lead = "Cannot judge this vLLM: most probes could not run."
        summary = [lead, *_unknown_lines(target, everything), *harm]
    else:
        summary = harm + _unknown_lines(target, findings) or ["No fault found."]
    summary += filter(None, [scheduler.remark(target, args.scheduler_cls)])

    code = Exit.OK
    if faults:
        code = Exit.DIFFERS
    elif is_blind or verdict.count_unknown(findings):
        code = Exit.UNKNOWN
    rows = _rows(findings, patches)
    lines = [target.title(), *summary]
    fields = target.fields() | {
        "verdict": summary,
        "judged": not is_blind,
        "cure": cure,
        "scheduler_cls": args.scheduler_cls,
        "probes": list(rows.values()),
    }
    if served:
        findings = [f for f in findings if not served.missing(f.probe)]
        lines.append(f"Serving {served.name} ({served.layout or 'layout unknown'})")
        fields["model"], fields["layout"] = served.name, served.layout
        fields["set_aside"] = [{"name": n, "needs": need} for n, need in aside.items()]
    lines += ["", *_detail_lines(findings, rows), *_aside_lines(aside)]
    return Report(lines, fields, code)


def _set_aside(findings: Sequence[Finding], served: model.Served) -> dict[str, str]:
    """Return the probes that would be reported, each with a need that is not met."""
    reported = (finding.probe for finding in findings if not finding.as_patched)
    return {p.name: need for p in reported if (need := served.missing(p))}


def _rows(findings: Sequence[Finding], patches: verdict.Patches) -> dict[str, Any]:
    return {
        finding.probe.name: {
            "name": finding.probe.name,
            "kind": finding.probe.kind.value,
            "result": finding.result.value,
            "severity": verdict.severity_of(finding.probe, patches),
            "summary": finding.probe.summary,
            "detail": finding.detail,
            "patches": verdict.current_names(finding.probe, patches),
        }
        for finding in findings
    }


def _unknown_lines(target: Target, findings: Sequence[Finding]) -> list[str]:
    shared = verdict.shared_obstacles(findings)
    failed = f"of {len(findings)} probes could not run"
    lines = [f"{count} {failed}: {why}" for why, count in shared.items()]
    if any(map(verdict.is_missing_module, shared)):
        lines.append(
            f"Install vLLM's dependencies for {target.python}, or name an interpreter "
            f"that has them: `{target.command('check', '--python', 'EXE')}`."
        )
    if rest := verdict.count_unknown(findings) - sum(shared.values()):
        lines.append(f"{rest} {failed}; see below.")
    return lines


def _detail_lines(
    findings: Sequence[Finding], rows: Mapping[str, Mapping[str, Any]]
) -> list[str]:
    def rank(finding: Finding) -> tuple[str, bool, int]:
        severity = rows[finding.probe.name]["severity"]
        return finding.probe.kind, finding.as_patched, [*Severity, None].index(severity)

    findings = sorted(findings, key=rank)
    shared = verdict.shared_obstacles(findings)
    heads = columns(
        [(f.probe.kind.value, f.result.value, f.probe.name) for f in findings]
    )
    lines = []
    for head, finding in zip(heads, findings, strict=True):
        lines.append(head)
        if finding.result is Result.UNKNOWN:
            if verdict.obstacle(finding) not in shared:
                lines.append(f"    {finding.detail}")
        elif not finding.as_patched:
            lines.append(f"    {finding.probe.summary}")
            lines.append(f"    seen: {finding.detail}")
            lines.append(f"    patch: {', '.join(rows[finding.probe.name]['patches'])}")
    return lines


def _aside_lines(aside: Mapping[str, str]) -> list[str]:
    by_need = defaultdict(list)
    for name, need in aside.items():
        by_need[need].append(name)
    lines = [f"    {need}: {', '.join(names)}" for need, names in by_need.items()]
    return ["", "Set aside, as this deployment is without", *lines] if aside else []
