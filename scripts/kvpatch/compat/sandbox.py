"""`kvpatch.sandbox`: the sandbox, with git's ids for its trees."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvpatch.git import scratch_repo
from kvpatch.installer import sandbox as plain
from kvpatch.installer.sandbox import (
    Attempt,
    File,
    Files,
    changed_files,
    files_at,
    read_file,
    stage,
)
from kvpatch.pins import Pin
from kvpatch.series import Patch

__all__ = [
    "Attempt",
    "File",
    "Files",
    "Sandbox",
    "changed_files",
    "files_at",
    "read_file",
    "sandbox",
    "stage",
]


class Sandbox(plain.Sandbox):
    """Takes any tree that its repository can read, and writes each result there."""

    def store(self, files: Mapping[str, File | None]) -> str:
        return self._write("--empty", files)

    def _write(self, base: str, files: Mapping[str, File | None]) -> str:
        self.git("read-tree", base)
        stage(self.git, files)
        return self.git("write-tree")

    def changes(self, old: str, new: str) -> Files:
        return changed_files(self.git, old, new)

    def attempt(self, tree: str, patch: Patch, **options: Any) -> Attempt:
        paths = self.paths(patch)
        self._trees[tree] = files_at(self.git, tree, paths)
        attempt = super().attempt(tree, patch, **options)
        if attempt.tree is None:
            return attempt
        files = files_at(self.git, attempt.tree, paths)
        return replace(attempt, tree=self._write(tree, files))


@contextmanager
def sandbox(pin: Pin, series: Sequence[Patch], *borrow: Path) -> Iterator[Sandbox]:
    with scratch_repo(*borrow) as git:
        yield Sandbox(git, pin, series)
