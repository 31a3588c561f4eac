"""Rewrite the tables in docs/releases.md: `python -m kvpatch.releases`.

Run it with an interpreter that has vLLM's dependencies.
"""

import argparse
import os
import sys
import tarfile
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from kvpatch.check.probes.registry import Kind, Probe, Result
from kvpatch.check.run import Finding, run_probes, select_probes
from kvpatch.check.verdict import nearest_pin, severities_near, severity_of
from kvpatch.contents import read_file
from kvpatch.errors import KvpatchError, note
from kvpatch.fetch import fetch_release
from kvpatch.installer.install import Install
from kvpatch.installer.sandbox import sandbox
from kvpatch.installer.survey import State, survey
from kvpatch.pins import Pin, all_pins, get_pin, patches_dir
from kvpatch.series import Severity, closure, read_series
from kvpatch.target import find_target

RELEASES = [f"0.{minor}.0" for minor in range(28, 36)]
MARKER = "<!-- python -m kvpatch.releases writes everything below this line. -->\n"

_TITLES = {
    Severity.WRONG_OUTPUT: "Wrong output, with no error",
    Severity.CRASH: "Crashes and stalls",
    Severity.LOST_HITS: "Lost hits",
    None: "Other faults",
    Severity.FEATURE: "Features",
}


def _unpack(sdist: Path, dest: Path) -> None:
    with tarfile.open(sdist) as tar:
        for member in tar:
            name = member.name.partition("/")[2]
            if name.startswith(("vllm/", "tests/", "docs/")) and member.isfile():
                tar.extract(member.replace(name=name), dest, filter="data")


def fits(pin: Pin, root: Path) -> dict[str, str]:
    """Say where `apply --only` of each patch succeeds on the release in `root`."""
    series = read_series(pin)
    cells = {}
    with sandbox(pin, series) as box:
        tree = box.store({path: read_file(root / path) for path in box.paths(*series)})
        for patch in series:
            wanted = closure(series, [patch])
            places = [
                place
                for place in ("install", "checkout")
                if not survey(box, tree, wanted, place == "checkout").having(
                    State.CONFLICTING
                )
            ]
            cells[patch.name] = "**yes**" if len(places) == 2 else [*places, "no"][0]
    return cells


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(before: Finding, after: Finding) -> str:
    """Say what `apply` does about one fault or feature."""
    if Result.UNKNOWN in (before.result, after.result):
        return "unknown"
    is_fault = before.probe.kind is Kind.FAULT
    if not after.as_patched:
        return "**stays**" if is_fault else "-"
    if before.as_patched:
        return "-" if is_fault else "stock"
    return "cured" if is_fault else "added"


def _probe_tables(cells: Mapping[str, Mapping[Probe, str]]) -> dict[str, str]:
    near = {version: severities_near(nearest_pin(version)) for version in cells}
    rows: dict[str, list[list[str]]] = {title: [] for title in _TITLES.values()}
    for probe in next(iter(cells.values())):
        is_fault = probe.kind is Kind.FAULT
        # A patch can mend something worse on the older releases that have the fault.
        having = [version for version in cells if cells[version][probe] != "-"]
        severities = near[max(having or cells, key=Version)]
        severity = severity_of(probe, severities) if is_fault else Severity.FEATURE
        rows[_TITLES[severity]].append(
            [f"`{probe.name}`: {probe.summary}", *(c[probe] for c in cells.values())]
        )
    return {title: _table(["", *cells], its) for title, its in rows.items() if its}


def _tiers(cells: Mapping[str, Mapping[Probe, str]]) -> str:
    rows = []
    for pin in _pins():
        counts = Counter(cells.get(pin.version, {}).values())
        figures = len(read_series(pin)), counts["cured"], counts["**stays**"]
        rows.append([pin.version, pin.tier.value, *map(str, figures)])
    return _table(["Release", "Tier", "Patches", "Faults cured", "Faults left"], rows)


def _unprobed(probes: Iterable[Probe]) -> str:
    probed = {name for probe in probes for name in probe.patches}
    subjects: dict[str, str] = {}
    versions = defaultdict(list)
    for pin in _pins():
        for patch in read_series(pin):
            if patch.name not in probed:
                subjects[patch.name] = patch.subject.rpartition("] ")[2]
                versions[patch.name].append(pin.version)
    return _table(
        ["Patch", "Carried on"],
        ([f"`{n}`: {subjects[n]}", ", ".join(versions[n])] for n in sorted(subjects)),
    )


def _pins() -> list[Pin]:
    return sorted(all_pins(), key=lambda pin: Version(pin.version))


def render(
    findings: Mapping[str, Sequence[Finding]],
    fitting: Mapping[str, Mapping[str, Mapping[str, str]]],
) -> str:
    """Return the tables.

    `findings` has the keys "VERSION" and "VERSION patched". `fitting` says, by pin,
    where its patches fit each release that has no series of its own.
    """
    cells = {
        version: {
            before.probe: _cell(before, after)
            for before, after in zip(
                stock, findings.get(f"{version} patched", stock), strict=True
            )
        }
        for version, stock in findings.items()
        if not version.endswith(" patched")
    }
    sections = {"Tiers": _tiers(cells), **_probe_tables(cells)}
    sections["Patches with no probe"] = _unprobed(next(iter(cells.values())))
    for pin, releases in fitting.items():
        sections[f"Where the {pin} patches apply"] = _table(
            ["Patch", *releases],
            (
                [f"`{name}`", *(its[name] for its in releases.values())]
                for name in next(iter(releases.values()))
            ),
        )
    return "".join(f"\n## {title}\n\n{table}" for title, table in sections.items())


def measure(python: str) -> str:
    pins = {pin.version: pin for pin in all_pins()}
    findings, fitting = {}, {}
    for version in sorted({*RELEASES, *pins}, key=Version):
        note(f"probing {version}")
        own = pins.get(version)
        with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder:
            _unpack(fetch_release(version, own.sha256 if own else None), Path(folder))
            target = find_target(Path(folder), python)
            findings[version] = run_probes(target, select_probes(()))
            if own and (series := read_series(own)):
                Install(target).apply(own, series, series)
                findings[f"{version} patched"] = run_probes(target, select_probes(()))
            else:
                fitting[version] = fits(get_pin(), target.root)
    return render(findings, {get_pin().version: fitting} if fitting else {})


def main() -> int:
    parser = argparse.ArgumentParser("python -m kvpatch.releases", description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="for the probes")
    page = patches_dir().parent / "docs" / "releases.md"
    try:
        # Without bytecode, each release would compile torch and the rest again.
        with tempfile.TemporaryDirectory(prefix="kvpatch-") as bytecode:
            os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
            os.environ.setdefault("PYTHONPYCACHEPREFIX", bytecode)
            tables = measure(parser.parse_args().python)
    except KvpatchError as error:
        note(str(error))
        return error.code
    page.write_text(page.read_text().partition(MARKER)[0] + MARKER + tables)
    print(page)
    return 0


if __name__ == "__main__":
    sys.exit(main())
