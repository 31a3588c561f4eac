"""Locks, atomic writes and the cache folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvpatch.errors import note

TEMP_SUFFIX = ".kvpatch-tmp"


def cache_dir() -> Path:
    """Return the folder for downloads and other files that can be made again."""
    if path := os.environ.get("KVPATCH_CACHE"):
        return Path(path).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvpatch"


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Hold an exclusive lock on a folder, and yield its file descriptor.

    The lock leaves no file behind and ends with the process, however that ends.
    """
    fd = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note(f"waiting for another kvpatch that is using {folder}")
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield fd
    finally:
        os.close(fd)


def temp_path(path: Path) -> Path:
    """Return where `path` is prepared. The name is fixed: hold a lock to use it."""
    return path.with_name(f".{path.name}{TEMP_SUFFIX}")


def write_new(path: Path, data: bytes) -> None:
    """Write a fresh file through to the disk, never into an existing inode."""
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, data: bytes) -> None:
    """Give `path` the content `data`, or leave it as it was."""
    temp = temp_path(path)
    try:
        write_new(temp, data)
        os.replace(temp, path)
    finally:
        temp.unlink(missing_ok=True)
