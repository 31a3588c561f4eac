"""Replace a set of files, each atomically, and put them all back on a failure."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpatch.contents import File
from kvpatch.errors import Unavailable
from kvpatch.files import write_new


class Swap:
    """Changes that are all staged first, so a full disk shows before any is made.

    No file is ever written into: installers hard-link files to their caches.
    """

    def __init__(self, folder: Path) -> None:
        self._steps: list[tuple[Path, Path | None]] = []
        self._undo: list[tuple[Path, Path | None]] = []
        self._new_folders: list[Path] = []
        self._slots = (folder / str(number) for number in itertools.count())

    def write(self, dest: Path, file: File | None) -> None:
        """Stage new content for `dest`, or its removal."""
        if file is None:
            self._steps.append((dest, None))
            return
        slot = next(self._slots)
        write_new(slot, file.data)
        # A new file takes after its folder, whatever the umask of this run.
        model = next(path for path in (dest, *dest.parents) if path.exists())
        mode = model.stat().st_mode & (0o7777 if model == dest else 0o666)
        if file.executable != bool(mode & 0o100):
            mode = mode | (mode & 0o444) >> 2 if file.executable else mode & ~0o111
        slot.chmod(mode)
        _copy_owner(model, slot)
        self._steps.append((dest, slot))

    def copy(self, source: Path, dest: Path) -> None:
        """Stage a copy of `source` with its mode and times."""
        slot = next(self._slots)
        write_new(slot, source.read_bytes())
        shutil.copystat(source, slot)
        _copy_owner(source, slot)
        self._steps.append((dest, slot))

    def link(self, source: Path, dest: Path) -> None:
        """Stage `source` itself as `dest`, which takes no space."""
        self._steps.append((dest, self._keep(source)))

    def _keep(self, path: Path) -> Path:
        slot = next(self._slots)
        try:
            os.link(path, slot, follow_symlinks=False)
        except (OSError, NotImplementedError):
            shutil.copy2(path, slot, follow_symlinks=False)
        return slot

    def commit(self) -> None:
        """Make the staged changes, in the order given."""
        steps, self._steps = self._steps, []
        olds = [self._keep(d) if os.path.lexists(d) else None for d, _ in steps]
        for (dest, new), old in zip(steps, olds, strict=True):
            if new:
                for folder in reversed(dest.parents):
                    if not folder.exists():
                        folder.mkdir()
                        self._new_folders.append(folder)
                        shutil.copymode(folder.parent, folder)
                        _copy_owner(folder.parent, folder)
            self._undo.append((dest, old))
            _put(new, dest)

    def roll_back(self) -> None:
        for dest, old in reversed(self._undo):
            _put(old, dest)
        for folder in reversed(self._new_folders):
            folder.rmdir()


def _put(source: Path | None, dest: Path) -> None:
    if source:
        os.replace(source, dest)
    else:
        dest.unlink(missing_ok=True)


def _copy_owner(source: Path, dest: Path) -> None:
    """Keep a user's files theirs when root patches them."""
    with suppress(OSError):
        status = source.stat()
        os.chown(dest, status.st_uid, status.st_gid)


@contextmanager
def swapping(folder: Path) -> Iterator[Swap]:
    """Yield a Swap that stages in `folder`, and is rolled back if the block fails."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    swap = Swap(folder)
    try:
        yield swap
    except BaseException:
        swap.roll_back()
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def require_writable(paths: Iterable[Path]) -> None:
    """Refuse now if any of these files can't be replaced."""
    for path in paths:
        folder = next(parent for parent in path.parents if parent.exists())
        if not os.access(folder, os.W_OK | os.X_OK):
            raise Unavailable(
                f"{folder} is read-only: run as its owner, or patch a writable copy"
            )


def prune_folders(start: Path, root: Path) -> None:
    """Remove the empty folders from `start` up to, but not including, `root`."""
    for folder in (start, *start.parents):
        if folder == root:
            return
        with suppress(OSError):
            folder.rmdir()
