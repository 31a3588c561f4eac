"""How bad the faults that the probes find are."""

from collections.abc import Iterable, Mapping

from kvpatch.pins import Pin, pins_near
from kvpatch.probes.registry import Probe
from kvpatch.series import Severity, all_names, named, read_series


def _worst(severities: Iterable[Severity | None]) -> Severity | None:
    return min(filter(None, severities), key=list(Severity).index, default=None)


def severities_near(pin: Pin) -> dict[str, Severity | None]:
    """Return each patch name's severity, in the nearest release that has it."""
    severities = {}
    for series in map(read_series, reversed(pins_near(pin))):
        for name in all_names(series):
            severities[name] = _worst(p.severity for p in named(series, [name]))
    return severities


def severity_of(
    probe: Probe, severities: Mapping[str, Severity | None]
) -> Severity | None:
    return _worst(map(severities.get, probe.patches))
