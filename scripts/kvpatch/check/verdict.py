"""How bad the faults that the probes find are, and what cures them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from kvpatch.check.probes.registry import Kind, Probe, Result
from kvpatch.check.run import Finding
from kvpatch.pins import Pin, pins_near
from kvpatch.series import Patch, Severity, all_names, named, read_series

_HARM = {
    Severity.WRONG_OUTPUT: "Wrong output, with no error",
    Severity.CRASH: "Crashes or stalls",
    Severity.LOST_HITS: "Lost hits",
}


def _worst(severities: Iterable[Severity | None]) -> Severity | None:
    return min(filter(None, severities), key=list(Severity).index, default=None)


def patches_near(pin: Pin) -> dict[str, list[Patch]]:
    """Return what each patch name stands for, in the nearest release that has it."""
    every_series = map(read_series, reversed(pins_near(pin)))
    return {name: named(s, [name]) for s in every_series for name in all_names(s)}


def severities(patches: Mapping[str, Sequence[Patch]]) -> dict[str, Severity | None]:
    return {name: _worst(p.severity for p in its) for name, its in patches.items()}


def severities_near(pin: Pin) -> dict[str, Severity | None]:
    return severities(patches_near(pin))


def current_names(probe: Probe, patches: Mapping[str, Sequence[Patch]]) -> list[str]:
    """Return the probe's patches, with a name that is gone replaced by its heirs'."""
    names = []
    for name in probe.patches:
        names += [patch.name for patch in patches.get(name, ())] or [name]
    return list(dict.fromkeys(names))


def severity_of(
    probe: Probe, severities: Mapping[str, Severity | None]
) -> Severity | None:
    return probe.severity or _worst(map(severities.get, probe.patches))


def count_unknown(findings: Iterable[Finding]) -> int:
    return sum(finding.result is Result.UNKNOWN for finding in findings)


def is_blind(findings: Sequence[Finding]) -> bool:
    """Whether most of the probes could not run."""
    return 2 * count_unknown(findings) > len(findings)


def faults_in(findings: Iterable[Finding]) -> list[Probe]:
    present = (f.probe for f in findings if f.result is Result.PRESENT)
    return [probe for probe in present if probe.kind is Kind.FAULT]


def harm_lines(
    faults: Sequence[Probe], severities: Mapping[str, Severity | None]
) -> list[str]:
    """Count the faults by severity, the worst first, and name the worst."""
    groups: dict[str, list[str]] = {harm: [] for harm in (*_HARM.values(), "Other")}
    for probe in faults:
        harm = _HARM.get(severity_of(probe, severities) or Severity.FEATURE, "Other")
        groups[harm].append(probe.name)
    lines: list[str] = []
    for harm, names in groups.items():
        if names:
            count = f"{len(names)} fault{'s' * (len(names) > 1)}"
            lines.append(
                f"{harm}: {count}" + ("" if lines else f" ({', '.join(names)})")
            )
    return lines


def curing(series: Sequence[Patch], probe: Probe) -> list[Patch]:
    """Of the patches that replace a name, the fixes are the cure if there are any."""
    heirs = [named(series, [name]) for name in probe.patches]
    return [p for its in heirs for p in [h for h in its if h.kind == "fix"] or its]


def cure_options(pin: Pin, faults: Sequence[Probe]) -> tuple[list[Probe], list[str]]:
    """Return the faults that the pin's series cures, and the options for `apply`."""
    series = read_series(pin)
    cured = [probe for probe in faults if all_names(series) >= set(probe.patches)]
    patches = [patch for probe in cured for patch in curing(series, probe)]
    features = ",".join(p.name for p in series if p in patches and p.kind == "feature")
    return cured, ["--fixes", *(["--only", features] if features else [])]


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
