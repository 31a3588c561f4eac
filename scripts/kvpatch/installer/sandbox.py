"""Try patches on copies of the files that they touch, far from the user's tree."""

import io
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from kvpatch.errors import Exit, KvpatchError
from kvpatch.git import Git, complaint, scratch_repo
from kvpatch.pins import Pin
from kvpatch.series import Patch
from kvpatch.stock import STOCK, commit_series, stock_repo


@dataclass(frozen=True)
class File:
    data: bytes
    executable: bool = False

    @property
    def git_mode(self) -> str:
        return "100755" if self.executable else "100644"


Files = dict[str, File | None]
"""Contents by path from the tree's root. None is a file that doesn't exist."""


def read_file(path: Path) -> File | None:
    try:
        return File(path.read_bytes(), bool(path.stat().st_mode & 0o100))
    except FileNotFoundError:
        return None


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

    def __init__(self, git: Git, pin: Pin, series: Sequence[Patch]) -> None:
        self.git = git
        self.pin = pin
        self.series = series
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
                raise KvpatchError(
                    Exit.BAD_SERIES,
                    f"{patch.path} is damaged ({complaint(result)}): get a fresh copy",
                )
            rows = os.fsdecode(result.stdout).split("\0")[:-1]
            paths += [row.split("\t", 2)[2] for row in rows]
        if any({"", "..", ".git"}.intersection(path.split("/")) for path in paths):
            raise KvpatchError(
                Exit.BAD_SERIES,
                f"{patch.path} names a file outside vLLM's sources: get a fresh copy",
            )
        return paths

    def paths(self, *patches: Patch, code_only: bool = False) -> list[str]:
        """Return the files that `patches` touch; `code_only` keeps those in vllm/."""
        paths = {path for patch in patches for path in self._touched_by(patch)}
        return sorted(p for p in paths if not code_only or p.startswith("vllm/"))

    def added_by(self, patch: Patch) -> list[str]:
        if b"\nnew file mode " not in patch.data:
            return []
        summary = self.git("apply", "--summary", stdin=patch.data)
        return re.findall(r"(?m)^ create mode \d+ (.+)$", summary)

    def merge_bases(self, patches: Sequence[Patch]) -> bytes:
        """Return a pack of the files that `git am -3` needs for the patches."""
        data = b"".join(self.mergeable[patch.name].data for patch in patches)
        blobs = re.findall(rb"(?m)^index (?!0{40})([0-9a-f]{40})\.\.", data)
        ids = b"".join(blob + b"\n" for blob in blobs)
        return self.git.raw("pack-objects", "--quiet", "--stdout", stdin=ids)

    def store(self, files: Mapping[str, File | None]) -> str:
        present = {path: file for path, file in files.items() if file}
        tree = self._ids.setdefault(frozenset(present.items()), str(len(self._ids)))
        self._trees.setdefault(tree, {**present})
        return tree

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
                patch = self.mergeable[patch.name]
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
        _lay_out(self.git.cwd, dict.fromkeys(files) if merge else files)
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
        raise KvpatchError(
            Exit.ENVIRONMENT,
            f"git can't try {patch.name} in {self.git.cwd} ({complaint(result)}): "
            "mend that and run again",
        )

    @cached_property
    def mergeable(self) -> dict[str, Patch]:
        """Each patch, with ids of files that are stored here: a merge needs that base.

        A fork's history usually holds the release's files. A shallow clone's may not,
        and a shared patch has another release's ids. Then the sdist gives the base.
        """
        if self._replay_series():
            return {patch.name: patch for patch in self.series}
        stock = stock_repo(self.pin)
        with self.git.path("objects/info/alternates").open("ab") as alternates:
            alternates.write(os.fsencode(stock / "objects") + b"\n")
        tip = commit_series(self.git, self.series, Git(stock)("rev-parse", STOCK))
        patches = {}
        for depth, patch in enumerate(reversed(self.series)):
            diff = self.git.raw(
                *("diff-tree", "--patch", "--binary", "--full-index", "--no-commit-id"),
                f"{tip}~{depth}",
            )
            head = patch.data.partition(b"\ndiff --git ")[0]
            patches[patch.name] = replace(patch, data=head + b"\n" + diff)
        return patches

    def _replay_series(self) -> bool:
        index = self.git.path("ancestor-index")
        git = self.git.with_env(GIT_INDEX_FILE=str(index))
        for patch in self.series:
            for step in (f"--build-fake-ancestor={index}", "--cached"):
                if git.attempt("apply", step, stdin=patch.data).returncode:
                    return False
        return True


@contextmanager
def sandbox(pin: Pin, series: Sequence[Patch], *borrow: Path) -> Iterator[Sandbox]:
    with scratch_repo(*borrow) as git:
        yield Sandbox(git, pin, series)


def _lay_out(folder: Path, files: Files) -> None:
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
        f"{file.git_mode if file else 0} {blob}\t{path}\0"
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
        files[path] = File(data, mode == "100755")
    return files


def _read_blobs(git: Git, ids: Sequence[str]) -> list[bytes]:
    request = "".join(f"{blob}\n" for blob in ids).encode()
    stream = io.BytesIO(git.raw("cat-file", "--batch=%(objectsize)", stdin=request))
    return [stream.read(int(stream.readline()) + 1)[:-1] for _ in ids]


def changed_files(git: Git, old: str, new: str, smudge: bool = False) -> Files:
    """Return the content in `new` of each file that differs from `old`."""
    names = git("diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new)
    return files_at(git, new, names.split("\0")[:-1], smudge)
