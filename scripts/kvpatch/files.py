"""Locks, atomic writes, the cache folder, and the text files under patches/."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvpatch.errors import BadSeries, note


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


def cached(kind: str, name: str, recipe: object, write: Callable[[Path], None]) -> Path:
    """Return the folder that `write` makes in the cache, once for each `recipe`."""
    key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
    folder = cache_dir() / kind / f"{name}-{key[:12]}"
    if folder.exists():
        return folder
    turn = folder.with_name(f".{folder.name}")  # Stays, for those who wait on it.
    turn.mkdir(parents=True, exist_ok=True)
    with locked(turn):
        if not folder.exists():
            scratch = empty_folder(turn / "scratch")
            write(scratch / name)
            (scratch / name).rename(folder)
            shutil.rmtree(scratch)
    return folder


def empty_folder(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    return path


def temp_path(path: Path) -> Path:
    """Return where `path` is prepared. The name is fixed: hold a lock to use it."""
    return path.with_name(f".{path.name}.kvpatch-tmp")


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


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise BadSeries(f"{path} is not UTF-8: save it so") from None


def read_lines(path: Path) -> list[str]:
    return read_text(path).splitlines() if path.exists() else []


def content(line: str) -> str:
    """Return a line without its comment and outer blanks."""
    return line.partition("#")[0].strip()
