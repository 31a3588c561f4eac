"""How bad the faults that the probes find are, and what cures them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from kvpatch.check.probes.registry import Kind, Probe, Result
from kvpatch.check.run import Finding
from kvpatch.pins import Pin, pins_near
from kvpatch.report import counted
from kvpatch.series import Patch, Severity, all_names, named, read_series

Patches = Mapping[str, Sequence[Patch]]
_HARM = {
    Severity.WRONG_OUTPUT: "Wrong output, with no error",
    Severity.CRASH: "Crashes or stalls",
    Severity.LOST_HITS: "Lost hits",
}


def patches_near(pin: Pin) -> Patches:
    """Return what each patch name stands for, in the nearest release that has it."""
    every_series = map(read_series, reversed(pins_near(pin)))
    return {name: named(s, [name]) for s in every_series for name in all_names(s)}


def current_names(probe: Probe, patches: Patches) -> list[str]:
    """Return the probe's patches, with a name that is gone replaced by its heirs'."""
    names = []
    for name in probe.patches:
        names += [patch.name for patch in patches.get(name, ())] or [name]
    return list(dict.fromkeys(names))


def severity_of(probe: Probe, patches: Patches) -> Severity | None:
    its = [patch for name in probe.patches for patch in patches.get(name, ())]
    return probe.severity or (min(its, key=Patch.rank).severity if its else None)


def count_unknown(findings: Iterable[Finding]) -> int:
    return sum(finding.result is Result.UNKNOWN for finding in findings)


def is_blind(findings: Sequence[Finding]) -> bool:
    """Whether most of the probes could not run."""
    return 2 * count_unknown(findings) > len(findings)


def faults_in(findings: Iterable[Finding]) -> list[Probe]:
    present = (f.probe for f in findings if f.result is Result.PRESENT)
    return [probe for probe in present if probe.kind is Kind.FAULT]


def harm_lines(faults: Sequence[Probe], patches: Patches) -> list[str]:
    """Count the faults by severity, the worst first, and name the worst."""
    groups: dict[str, list[str]] = {harm: [] for harm in (*_HARM.values(), "Other")}
    for probe in faults:
        harm = _HARM.get(severity_of(probe, patches) or Severity.FEATURE, "Other")
        groups[harm].append(probe.name)
    lines: list[str] = []
    for harm, names in groups.items():
        if names:
            worst = "" if lines else f" ({', '.join(names)})"
            lines.append(f"{harm}: {counted(len(names), 'fault')}{worst}")
    return lines


def shared_obstacles(findings: Iterable[Finding]) -> dict[str, int]:
    """Count the probes that a missing module, or one same failure, stopped."""
    counts = Counter(obstacle(f) for f in findings if f.result is Result.UNKNOWN)
    return {why: n for why, n in counts.items() if n > 1 or is_missing_module(why)}


def obstacle(finding: Finding) -> str:
    missing = re.search(r"No module named '[^']+'", finding.detail)
    return missing[0] if missing else finding.detail


def is_missing_module(why: str) -> bool:
    """A module of vLLM's own that is missing only means another release."""
    return bool(re.match(r"No module named '(?!vllm[.'])", why))
