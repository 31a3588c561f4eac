"""Try patches on copies of the files that they touch, far from the user's tree."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from kvpatch.contents import File, Files, files_at, lay_out, read_file, stage
from kvpatch.errors import BadSeries, Unavailable
from kvpatch.git import Git, complaint, scratch_repo
from kvpatch.installer.merging import Merging
from kvpatch.pins import Pin
from kvpatch.series import Patch, read_series


@dataclass(frozen=True)
class Attempt:
    tree: str | None
    """The result, or None if the patch doesn't fit."""
    offset: int = 0
    """How many lines from their stated places the hunks were found, in all."""
    trouble: str = ""
    """A file that the patch doesn't fit."""


class Sandbox:
    """A scratch repository, and the states of the target that were tried in it.

    A state is called a tree. Trees with equal files have the same id.
    """

    def __init__(self, git: Git, pin: Pin) -> None:
        self.git = git
        self.pin = pin
        self.series = read_series(pin)
        self.merging = Merging(git, pin, self.series)
        self._trees: dict[str, Files] = {}
        self._ids: dict[frozenset[tuple[str, File]], str] = {}
        self._copies: dict[File, File] = {}
        self._touched_by = cache(self._ask_paths)
        # An answer holds for every tree in which the patch's own files are the same.
        self._try = cache(self._run_apply)

    def _ask_paths(self, patch: Patch) -> list[str]:
        paths: list[str] = []
        # The reverse names the old side of a rename.
        for reverse in ([], ["-R"]) if b"\nrename from " in patch.data else ([],):
            result = self.git.attempt(
                "apply", "--numstat", "-z", *reverse, stdin=patch.data
            )
            if result.returncode:
                raise BadSeries(
                    f"{patch.path} is damaged ({complaint(result)}): get a fresh copy"
                )
            rows = os.fsdecode(result.stdout).split("\0")[:-1]
            paths += [row.split("\t", 2)[2] for row in rows]
        if any({"", "..", ".git"}.intersection(path.split("/")) for path in paths):
            raise BadSeries(
                f"{patch.path} names a file outside vLLM's sources: get a fresh copy"
            )
        return paths

    def paths(self, *patches: Patch, code_only: bool = False) -> list[str]:
        """Return the files that `patches` touch; `code_only` keeps those in vllm/."""
        paths = {path for patch in patches for path in self._touched_by(patch)}
        return sorted(p for p in paths if not code_only or p.startswith("vllm/"))

    def store(self, files: Mapping[str, File | None]) -> str:
        present = {path: file for path, file in files.items() if file}
        tree = self._ids.setdefault(frozenset(present.items()), str(len(self._ids)))
        self._trees.setdefault(tree, {**present})
        return tree

    def files(self, tree: str) -> Files:
        return self._trees[tree]

    def changes(self, old: str, new: str) -> Files:
        before, after = self._trees[old], self._trees[new]
        paths = sorted(before | after)
        return {p: after.get(p) for p in paths if before.get(p) != after.get(p)}

    def attempt(
        self,
        tree: str,
        patch: Patch,
        *,
        reverse: bool = False,
        code_only: bool = False,
        three_way: bool = False,
        without: Sequence[str] = (),
    ) -> Attempt:
        """Apply a patch to a tree: by context, and failing that by a merge."""
        files, paths = self._trees[tree], self.paths(patch, code_only=code_only)
        own = tuple((path, files.get(path)) for path in paths if path not in without)
        if not own:
            return Attempt(tree)
        flags = tuple(f"--exclude={path}" for path in without)
        flags += ("-R",) * reverse + ("--include=vllm/*",) * code_only
        changed, attempt = self._try(patch, flags, own)
        if attempt.trouble and three_way:
            if patch in self.series:  # Any other is a commit of the checkout.
                patch = self.merging.patches[patch.name]
            changed, attempt = self._try(patch, (*flags, "--cached", "--3way"), own)
        if attempt.trouble:
            return attempt
        return replace(attempt, tree=self.store(files | changed))

    def _run_apply(
        self,
        patch: Patch,
        flags: tuple[str, ...],
        own: tuple[tuple[str, File | None], ...],
    ) -> tuple[Files, Attempt]:
        """Return what becomes of the patch's own files, and the attempt less its tree.

        Only a merge goes through git's index, which takes five more runs of git.
        """
        files, merge = dict(own), "--3way" in flags
        # Even with --cached, a merge stops at a file that lies on disk.
        lay_out(self.git.cwd, dict.fromkeys(files) if merge else files)
        if merge:
            self.git("read-tree", "--empty")
            stage(self.git, files)
        result = self.git.attempt(
            "apply", "-v", "--whitespace=nowarn", *flags, stdin=patch.data
        )
        report = result.stderr.decode(errors="replace")
        if result.returncode == 0:
            if merge:
                files = files_at(self.git, self.git("write-tree"), list(files))
            else:
                files = {path: read_file(self.git.cwd / path) for path in files}
            files = {p: f and self._copies.setdefault(f, f) for p, f in files.items()}
            offsets = re.findall(r"\(offset -?(\d+) line", report)
            return files, Attempt(None, sum(map(int, offsets)))
        for path in files:
            if re.search(rf"^(U|error:) {re.escape(path)}(:|$)", report, re.MULTILINE):
                return {}, Attempt(None, trouble=path)
        raise Unavailable(
            f"git can't try {patch.name} in {self.git.cwd} ({complaint(result)}): "
            "mend that and run again"
        )


@contextmanager
def sandbox(pin: Pin, *borrow: Path) -> Iterator[Sandbox]:
    with scratch_repo(*borrow) as git:
        yield Sandbox(git, pin)
