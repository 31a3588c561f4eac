"""Files as values: read from and written to a folder or git."""

import io
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvpatch.git import Git


@dataclass(frozen=True)
class File:
    data: bytes
    executable: bool = False


_MODES = {False: "100644", True: "100755"}
Files = dict[str, File | None]
"""Contents by path from the tree's root. None is a file that doesn't exist."""


def read_file(path: Path) -> File | None:
    try:
        return File(path.read_bytes(), bool(path.stat().st_mode & 0o100))
    except FileNotFoundError:
        return None


def lay_out(folder: Path, files: Files) -> None:
    for name, file in files.items():
        path = folder / name
        path.unlink(missing_ok=True)
        if file:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file.data)
            if file.executable:
                path.chmod(0o755)


def stage(git: Git, files: Mapping[str, File | None]) -> None:
    """Put `files` in git's index."""
    with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder:
        copies = [Path(folder, str(number)) for number in range(len(files))]
        for copy, file in zip(copies, files.values(), strict=True):
            copy.write_bytes(file.data if file else b"")
        blobs = git("hash-object", "-w", "--no-filters", "--", *copies).split()
    entries = (
        f"{_MODES[file.executable] if file else 0} {blob}\t{path}\0"
        for (path, file), blob in zip(files.items(), blobs, strict=True)
    )
    git("update-index", "-z", "--index-info", stdin=os.fsencode("".join(entries)))


def files_at(git: Git, tree: str, paths: Sequence[str], smudge: bool = False) -> Files:
    """Read files from a tree; with `smudge`, as git would check them out."""
    files: Files = dict.fromkeys(paths)
    listing = git("ls-tree", "-z", tree, "--", *paths) if paths else ""
    entries = [entry.split(maxsplit=3) for entry in listing.split("\0")[:-1]]
    if smudge:  # --batch would give the size from before the filters.
        blobs = [git.raw("cat-file", "--filters", f"{tree}:{e[3]}") for e in entries]
    else:
        blobs = _read_blobs(git, [entry[2] for entry in entries])
    for (mode, _, _, path), data in zip(entries, blobs, strict=True):
        files[path] = File(data, mode == _MODES[True])
    return files


def _read_blobs(git: Git, ids: Sequence[str]) -> list[bytes]:
    request = "".join(f"{blob}\n" for blob in ids).encode()
    stream = io.BytesIO(git.raw("cat-file", "--batch=%(objectsize)", stdin=request))
    return [stream.read(int(stream.readline()) + 1)[:-1] for _ in ids]


def changed_files(git: Git, old: str, new: str, smudge: bool = False) -> Files:
    """Return the content in `new` of each file that differs from `old`."""
    names = git("diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new)
    return files_at(git, new, names.split("\0")[:-1], smudge)
