"""The parts of the repository that are written from the patches, for a reader.

vllm/ and tests/v1/ get the files that the main pin's series adds. Two READMEs lead
from each edited file, and from each layer, to its patches.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from kvpatch.contents import files_at
from kvpatch.errors import note
from kvpatch.git import Git
from kvpatch.maintainer.storage import Changes
from kvpatch.pins import Pin, get_pin, pins_by_age
from kvpatch.report import markdown
from kvpatch.series import Patch, layers, read_series

_COPIED = ("vllm/", "tests/v1/")
_VLLMS_HEADER = b"# SPDX-License-Identifier:"
_WRITTEN = (
    "`kvpatch export` writes this page. [Edit the series](../docs/maintaining.md)"
)


def overview_changes(pin: Pin, git: Git) -> Changes:
    """Return what brings them up to date with the pin's series, which `git` holds."""
    root = pin.folder.parents[1]
    wanted: Changes = {pin.folder.with_name("README.md"): _patches_readme()}
    if pin == get_pin():
        wanted |= _copies(root, read_series(pin), git)
        wanted[root / "vllm/README.md"] = _vllm_readme(pin)
    return {path: data for path, data in wanted.items() if data != _content(path)}


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _copies(root: Path, series: Sequence[Patch], git: Git) -> Changes:
    """A module without vLLM's header is somebody's own, and is left alone."""
    added = [p for patch in series for p in patch.added_files if p.startswith(_COPIED)]
    there = [path for top in _COPIED for path in root.glob(f"{top}**/*.py")]
    copies: Changes = {
        p: None for p in there if p.read_bytes().startswith(_VLLMS_HEADER)
    }
    for name, file in files_at(git, "HEAD", added).items():
        path, data = root / name, file.data if file else None
        if path in copies or _content(path) in (None, data):
            copies[path] = data
        else:
            note(f"{path} lacks vLLM's header, so it stays: delete it to get the copy")
    return copies


def link(patch: Patch) -> str:
    """From any folder at the project's top."""
    return f"[{patch.name}](../patches/{patch.path.parent.name}/{patch.path.name})"


def section(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    lines = ["", f"## {title}", "", *markdown(header, cells, pad=False), ""]
    return "\n".join(lines) if cells else ""


def _vllm_readme(pin: Pin) -> bytes:
    series = read_series(pin)
    added = {path for patch in series for path in patch.added_files}
    links = defaultdict(list)
    for patch in series:
        for path in patch.files:
            if path.startswith("vllm/"):
                links[path].append(link(patch))
    new, edited = [], []
    for path in sorted(links):
        name, patches = path.removeprefix("vllm/"), ", ".join(links[path])
        if path in added:
            new.append([f"[{name}]({name})", patches])
        else:
            edited.append([f"`{name}`", patches])
    return (
        f"# The change to vLLM {pin.version}\n\n"
        "This folder holds the modules that the series adds, and "
        "[tests/v1](../tests/v1) its new tests.\n"
        "They are copies for reading, and run only inside vLLM: "
        "`kvpatch import` lays down the whole tree.\n\n"
        f"{_WRITTEN}, not these files.\n"
        + section("New modules", ["File", "Patches"], new)
        + section("Upstream's files that the series edits", ["File", "Patches"], edited)
    ).encode()


def _patches_readme() -> bytes:
    main = get_pin()
    releases = [
        [f"[{p.version}](v{p.version}/series)", p.tier.value, str(len(read_series(p)))]
        for p in reversed(pins_by_age())
    ]
    return (
        "# The patches\n\n"
        "Each vLLM release in [pins](pins) has a folder, whose `series` gives the "
        f"order.\nBelow is the series for {main.version}. No layer requires a later "
        "one, so a fork may stop after any.\n"
        "[What each patch cures](../docs/patches.md) covers every release.\n\n"
        f"{_WRITTEN}, not this page.\n"
        + "".join(
            section(
                layer,
                ["Patch", "Change", "Requires"],
                ([link(p), p.title, ", ".join(p.requires)] for p in patches),
            )
            for layer, patches in layers(read_series(main)).items()
        )
        + section("Releases", ["Release", "Tier", "Patches"], releases)
    ).encode()
