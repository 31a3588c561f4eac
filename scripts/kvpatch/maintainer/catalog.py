"""docs/patches.md: every patch of every release, from the patches themselves."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path

from kvpatch.check.probes.registry import Kind, Result
from kvpatch.check.run import run_probes, select_probes
from kvpatch.check.verdict import is_blind
from kvpatch.errors import Undecided, note
from kvpatch.maintainer.overview import link, section
from kvpatch.pins import get_pin, patches_dir, pins_by_age
from kvpatch.series import Patch, Severity, fixed_upstream, layers, read_series
from kvpatch.stock import lay_down
from kvpatch.target import find_target

_HEAD = """\
# The patches

Each release has its own series, written for that release's code. A name means the same
purpose in all of them. A patch's message gives the symptom, the cause and the reason
for the fix, and the patch carries its regression test. `kvpatch list --pin VERSION`
shows what each requires.

A release that is not listed either lacks the fault or [keeps it](#faults-that-stay).
`kvpatch check` tells for any tree, where the fault has a probe.

`kvpatch catalog` writes this page: [edit the patches](maintaining.md), not the page.
"""
_FIXES = {
    Severity.WRONG_OUTPUT: "Fixes for wrong output, with no error",
    Severity.CRASH: "Fixes for crashes and stalls",
    Severity.LOST_HITS: "Fixes for lost hits",
}
_STAYING = "Faults that stay"

Versions = Mapping[str, Patch]
"""A patch in each release that has it, the oldest first."""


def page_path() -> Path:
    return patches_dir().parent / "docs/patches.md"


def page(staying: str | None = None) -> str:
    """Without a new section on the faults that stay, keep the one that is there."""
    if staying is None:
        old = page_path().read_text() if page_path().exists() else ""
        staying = "".join(old.partition(f"\n## {_STAYING}\n")[1:])
    carried: dict[str, dict[str, Patch]] = defaultdict(dict)
    sections: dict[str, str] = {}
    for pin in reversed(pins_by_age()):
        for layer, patches in layers(read_series(pin)).items():
            for patch in patches:
                carried[patch.name] = {pin.version: patch} | carried[patch.name]
                sections.setdefault(patch.name, f"Features: {layer.lower()}")
    rows: dict[str, list[list[str]]] = {title: [] for title in _FIXES.values()}
    for name, versions in carried.items():
        patch = min(reversed(versions.values()), key=Patch.rank)
        title = _FIXES.get(patch.severity or Severity.FEATURE, sections[name])
        row = [link(patch), _symptom(patch), patch.title, _releases(versions)]
        rows.setdefault(title, []).append(row)
    header = ["Patch", "On stock", "Change", "Releases"]
    tables = "".join(section(title, header, its) for title, its in rows.items())
    old_names = section("Old names", ["Name", f"On {get_pin().version}"], _old_names())
    return _HEAD + tables + old_names + staying


def _symptom(patch: Patch) -> str:
    """The message's first sentence."""
    return re.split(r"(?<=\.)(?<!e\.g\.) ", " ".join(patch.description.split()))[0]


def _releases(versions: Versions) -> str:
    spans = []
    every = [pin.version for pin in pins_by_age()]
    for has_it, run in groupby(every, key=versions.__contains__):
        first, *rest = run
        if has_it:
            spans.append(f"{first} to {rest[-1]}" if rest else first)
    *_, newest = versions.values()
    upstream = f"; fixed upstream in {newest.fixed_in}" if newest.fixed_in else ""
    return ", ".join(spans) + upstream


def _old_names() -> Iterator[list[str]]:
    series = read_series(get_pin())
    heirs = defaultdict(list)
    for patch in series:
        for name in patch.replaces:
            heirs[name].append(link(patch))
    for name in sorted(heirs.keys() - {patch.name for patch in series}):
        yield [f"`{name}`", f"Selects {', '.join(heirs[name])}"]
    releases = defaultdict(list)
    for name, release in sorted(fixed_upstream(get_pin()).items()):
        releases[release].append(f"`{name}`")
    for release, names in sorted(releases.items(), reverse=True):
        yield [", ".join(names), f"Nothing to apply: fixed upstream in {release}"]


def probe_staying(python: str | None) -> str:
    """Return the section on the faults that `check` still finds after `apply`."""
    faults = [probe for probe in select_probes(()) if probe.kind is Kind.FAULT]
    releases: dict[str, list[str]] = defaultdict(list)
    for pin in pins_by_age():
        note(f"probing {pin.version}")
        with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder:
            tree = lay_down(pin, Path(folder, "tree"), read_series(pin))
            findings = run_probes(find_target(tree, python), faults)
        if is_blind(findings):
            raise Undecided(
                f"the probes can't run on {pin.version}: give --python an interpreter "
                "that has vLLM's dependencies"
            )
        for finding in findings:
            if not finding.as_patched:
                doubt = " (unknown)" if finding.result is Result.UNKNOWN else ""
                releases[finding.probe.name].append(pin.version + doubt)
    rows = [
        [f"`{probe.name}`", probe.summary, ", ".join(releases[probe.name])]
        for probe in faults
        if probe.name in releases
    ]
    return section(_STAYING, ["Probe", "After `kvpatch apply`", "Releases"], rows)
