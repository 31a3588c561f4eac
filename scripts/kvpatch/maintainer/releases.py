"""Rewrite the tables in docs/releases.md: `python -m kvpatch.releases`.

Run it with an interpreter that has vLLM's dependencies.
"""

import argparse
import os
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from kvpatch.errors import KvpatchError, note
from kvpatch.fetch import fetch_release
from kvpatch.installer.install import Install
from kvpatch.installer.sandbox import read_file, sandbox
from kvpatch.installer.survey import State, survey
from kvpatch.pins import Pin, all_pins, patches_dir
from kvpatch.prober.check import Finding, run_probes, select_probes
from kvpatch.probes.registry import Kind, Result
from kvpatch.series import closure, read_series
from kvpatch.target import find_target

RELEASES = [f"0.{minor}.0" for minor in range(28, 36)]
MARKER = "<!-- python -m kvpatch.releases writes everything below this line. -->\n"

_CELLS = {Result.PRESENT: "**yes**", Result.ABSENT: "no", Result.UNKNOWN: "unknown"}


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


def render(
    findings: Mapping[str, Sequence[Finding]],
    fitting: Mapping[str, Mapping[str, Mapping[str, str]]],
) -> str:
    """Return the tables, from findings by column and fits by pin and release."""
    rows = list(zip(*findings.values(), strict=True))
    sections = {}
    for title, kind in (("Faults", Kind.FAULT), ("Features", Kind.FEATURE)):
        sections[title] = _table(
            ["Probe", *findings],
            (
                [f"`{row[0].probe.name}`", *(_CELLS[cell.result] for cell in row)]
                for row in rows
                if row[0].probe.kind is kind
            ),
        )
    sections["What each probe looks for"] = _table(
        ["Probe", "Looks for", "Patch"],
        (
            [f"`{probe.name}`", probe.summary, f"`{'`, `'.join(probe.patches)}`"]
            for probe in (row[0].probe for row in rows)
        ),
    )
    probed = {name for row in rows for name in row[0].probe.patches}
    names = {name for pin, releases in fitting.items() for name in releases[pin]}
    unprobed = ", ".join(f"`{name}`" for name in sorted(names - probed))
    sections["What each probe looks for"] += (
        f"\nThese patches have no probe: {unprobed}.\n"
        if unprobed
        else "\nEvery patch has a probe.\n"
    )
    for pin, releases in fitting.items():
        sections[f"Where the {pin} patches apply"] = _table(
            ["Patch", *releases],
            (
                [f"`{name}`", *(cells[name] for cells in releases.values())]
                for name in releases[pin]
            ),
        )
    return "".join(f"\n## {title}\n\n{table}" for title, table in sections.items())


def measure(python: str) -> str:
    pins = {pin.version: pin for pin in all_pins()}
    stock, patched = {}, {}
    fitting: dict[str, dict[str, dict[str, str]]] = {version: {} for version in pins}
    for version in sorted({*RELEASES, *pins}, key=Version):
        note(f"probing {version}")
        own = pins.get(version)
        with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder:
            _unpack(fetch_release(version, own.sha256 if own else None), Path(folder))
            target = find_target(Path(folder), python)
            stock[version] = run_probes(target, select_probes(()))
            for pin in pins.values():
                fitting[pin.version][version] = fits(pin, target.root)
            if own and (series := read_series(own)):
                Install(target).apply(own, series, series)
                patched[f"{version} patched"] = run_probes(target, select_probes(()))
    return render(stock | patched, fitting)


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
