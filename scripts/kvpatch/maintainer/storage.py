"""Which files under patches/ hold a series, when releases share some of them.

A file belongs to the release in whose folder it lies. Others name it in their
`series`, with the id of its text. When the owner changes it, they keep that text.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from kvpatch.errors import BadSeries
from kvpatch.files import read_lines
from kvpatch.git import Git
from kvpatch.pins import Pin, Tier
from kvpatch.series import Patch, Row, layers, parse_patch, read_patch, series_rows

_HEADING = "### "

Changes = dict[Path, bytes | None]
"""The new content of each file that must change, in order. None deletes it."""


def choose_file(
    pin: Pin, patch: Patch, fits: Callable[[Patch], bool], share: bool
) -> Patch:
    """Return a stored patch that makes the same commit as `patch`, or else `patch`.

    A full release keeps files of its own, whose ids let `git am -3` merge. The
    others stay with the file that they name; with `share` they prefer another's.
    """
    if pin.tier is Tier.FULL:
        return patch
    named = [r.path for r in series_rows(pin.folder) if r.path.stem == patch.name]
    stored = sorted(pin.folder.parent.glob(f"v*/{patch.path.name}"), reverse=True)
    others = [path for path in stored if path != patch.path]
    for path in [*others, *named] if share else [*named, *others]:
        found = read_patch(path)
        if found and found.message == patch.message and fits(found):
            return found
    return patch


def series_changes(folder: Path, patches: Sequence[Patch]) -> Changes:
    """Return what makes `patches` the series in `folder`, and changes no other."""
    own = {patch.path: patch for patch in patches if patch.path.parent == folder}
    changes = _keep_others(folder, own)
    for path, patch in own.items():
        if not path.exists() or path.read_bytes() != patch.data:
            changes[path] = patch.data
    changes |= _rewrite_series(folder, patches)
    for row in series_rows(folder):
        if row.path.parent == folder and row.path not in own and row.path.exists():
            changes[row.path] = None
    return changes


def _keep_others(folder: Path, own: dict[Path, Patch]) -> Changes:
    """Move each text that `folder` gives up to the newest release that uses it."""
    changes: Changes = {}
    heirs: dict[bytes, Patch] = {}
    for series in sorted(folder.parent.glob("v*/series"), reverse=True):
        if series.parent == folder:
            continue
        lines = read_lines(series)
        for row in series_rows(series.parent):
            if row.path.parent != folder:
                continue
            old, new = _text_of(row), own.get(row.path)
            if new and new.data == old.data:
                continue
            moved = replace(old, path=series.with_name(old.path.name))
            heir = heirs.setdefault(old.data, moved)
            changes[heir.path] = heir.data
            lines[row.number - 1] = _line(series.parent, heir, lines[row.number - 1])
        if lines != read_lines(series):
            changes[series] = _join(lines)
    return changes


def _text_of(row: Row) -> Patch:
    """After a merge or an edit by hand, only the project's history has the text."""
    patch = read_patch(row.path)
    if patch and row.holds(patch):
        return patch
    git = Git(row.path.parents[1], isolated=False)
    found = git.attempt("cat-file", "blob", row.blob or "")
    if found.returncode:
        raise BadSeries(
            f"another release needs an older {row.path}, which git doesn't have: "
            "put that file back, or run `git fetch --unshallow`"
        )
    return parse_patch(row.path, found.stdout)


def _rewrite_series(folder: Path, patches: Sequence[Patch]) -> Changes:
    """Each layer gets a heading. Each name keeps the comments above and beside it."""
    old = read_lines(folder / "series")
    headings = {its[0].name: layer for layer, its in layers(patches).items()}
    rows = {}
    start = 0
    for row in series_rows(folder):
        rows[row.path.stem] = row, old[start : row.number]
        start = row.number
    lines = []
    for patch in patches:
        if patch.name in headings:
            lines.append(_HEADING + headings[patch.name])
        if patch.name not in rows:
            lines.append(_line(folder, patch))
            continue
        row, (*above, line) = rows[patch.name]
        same = row.path == patch.path and row.holds(patch)
        lines += _without_headings(above)
        lines.append(line if same else _line(folder, patch, line))
    lines += _without_headings(old[start:])
    return {} if lines == old else {folder / "series": _join(lines)}


def _without_headings(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if not line.startswith(_HEADING)]


def _line(folder: Path, patch: Patch, old_line: str = "") -> str:
    entry = patch.path.name
    if patch.path.parent != folder:
        entry = f"../{patch.path.parent.name}/{entry}  # blob {patch.blob}"
    comments = [c for c in old_line.split("#")[1:] if not c.startswith(" blob ")]
    return "  #".join([entry, *comments])


def _join(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
