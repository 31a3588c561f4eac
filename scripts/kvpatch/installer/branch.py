"""Move a checkout's branch, index and files together, or not at all.

The commits are made aside. Then the files, the index and last the branch move to
them, after a note in .git/kvpatch that lets the next run undo a move cut short.
"""

import os
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kvpatch.contents import Files, changed_files, files_at, read_file, stage
from kvpatch.errors import Conflict, UsageError, note
from kvpatch.files import replace_file
from kvpatch.git import PROJECT, Git
from kvpatch.installer.record import dump_record, load_record, text
from kvpatch.installer.swap import prune_folders, require_writable, swapping
from kvpatch.target import Target


@dataclass(frozen=True)
class Record:
    pins: dict[str, str] = field(default_factory=dict)
    """The pin behind each commit that `apply` made."""
    moving: list[str] = field(default_factory=list)
    """The old and the new HEAD, while a move is under way."""

    @staticmethod
    def parse(fields: dict[str, Any]) -> "Record":
        pins = {commit: text(pin) for commit, pin in fields["pins"].items()}
        return Record(pins, [*map(text, fields["moving"])])


class Branch:
    """One run's view of the repository. Create it while holding the target's lock."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.root = target.root
        self.git = Git(target.root, isolated=False)
        self.folder = self.git.path("kvpatch")
        self.index = self.folder.with_name("index")
        self.staging = self.root / ".kvpatch-tmp"
        self.record = load_record(self.folder / "record.json", Record.parse) or Record()
        self.head = self.git("rev-parse", "--verify", "HEAD")
        self.interrupted = self.staging.exists()

    def _prepare(self, dry_run: bool) -> None:
        """Undo a move that was cut short, then insist on a clean checkout."""
        self.git.refuse_operation()
        if (lock := self.index.with_suffix(".lock")).exists():
            raise Conflict(
                f"{lock} exists: wait for the other git, or delete it if none runs"
            )
        half_moved = self._half_moved()
        if (self.record.moving or self.interrupted) and not dry_run:
            note("tidying up after a run that was cut short")
            with self._switching(half_moved, self.head):
                pass
            self._save(replace(self.record, moving=[]))
        self.git.refuse_edits(besides=half_moved)

    def _half_moved(self) -> Files:
        """Return HEAD's content for the files of a cut move that nobody has edited."""
        ends = [commit for commit in self.record.moving if commit != self.head]
        if len(ends) != 1 or not self.git.resolve(f"{ends[0]}^{{commit}}"):
            return {}
        other = changed_files(self.git, self.head, ends[0], smudge=True)
        here = files_at(self.git, self.head, list(other), smudge=True)
        return {
            path: file
            for path, file in here.items()
            if read_file(self.root / path) in (file, other[path], None)
        }

    def _hidden_edits(self, paths: Sequence[str]) -> list[str]:
        """Return the files that differ from HEAD while git is told not to look."""
        marked = [path for path, tag in _tags(self.git, paths).items() if tag != "H"]
        return [
            path
            for path, file in files_at(self.git, self.head, marked, smudge=True).items()
            if (now := read_file(self.root / path)) and file and now.data != file.data
        ]

    def _require_room(self, paths: Sequence[str]) -> None:
        if not paths:
            return
        for path in self._hidden_edits(sorted(set(paths) - set(self._half_moved()))):
            raise Conflict(
                f"{self.root} has an edit that git is told to overlook: run `git "
                f"update-index --no-skip-worktree {path} && git update-index "
                f"--no-assume-unchanged {path}`, then commit or stash it"
            )
        tracked = self.git("ls-tree", "-z", "--name-only", self.head, "--", *paths)
        for path in sorted(set(paths) - {*tracked.split("\0"), *self._half_moved()}):
            if os.path.lexists(self.root / path):
                raise Conflict(
                    f"the untracked file {self.root / path} is in the way: move it"
                )
        require_writable([self.folder, self.staging, *(self.root / p for p in paths)])

    def _identity(self) -> str | None:
        result = self.git.attempt(
            "-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT"
        )
        return result.stdout.decode(errors="surrogateescape").rsplit(" ", 2)[0] or None

    def _require_identity(self) -> str:
        if identity := self._identity():
            return identity
        raise UsageError(
            "this needs your name: set user.name and user.email with `git config`"
        )

    def _commit(
        self, parent: str, steps: Sequence[tuple[str, Files]], as_project: bool
    ) -> list[str]:
        """Make a chain of commits that no ref points to yet."""
        roles = ["AUTHOR"] * as_project if self._identity() else ["AUTHOR", "COMMITTER"]
        env = {f"GIT_{r}_{key}": v for r in roles for key, v in PROJECT.items()}
        signed = self.git("config", "--type=bool", "--default=false", "commit.gpgSign")
        commits = []
        with self._spare_index() as git:
            git = git.with_env(**env)
            git("read-tree", parent)
            for message, changes in steps:
                stage(git, changes)
                parent = git(
                    *("commit-tree", git("write-tree"), "-p", parent),
                    *["-S"] * (signed == "true"),
                    stdin=message.encode(errors="surrogateescape"),
                )
                commits.append(parent)
        return commits

    @contextmanager
    def _spare_index(self) -> Iterator[Git]:
        """Yield git with a copy of the index, so that no kill leaves it locked."""
        folder = self.folder / "index-tmp"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            shutil.copy2(self.index, folder / "index")
            yield self.git.with_env(GIT_INDEX_FILE=str(folder / "index"))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _move(self, new: str, pins: dict[str, str]) -> None:
        files = changed_files(self.git, self.head, new, smudge=True)
        self._save(Record(self.record.pins | pins, [self.head, new]))
        with _signals_held():
            with self._switching(files, new):
                try:
                    self.git("update-ref", "-m", "kvpatch", "HEAD", new, self.head)
                except BaseException:
                    if self.git.resolve("HEAD") != new:  # Once moved, the files stay.
                        raise
            with suppress(OSError):  # The move is complete, and the next run sees that.
                self._save(replace(self.record, moving=[]))

    @contextmanager
    def _switching(self, files: Files, commit: str) -> Iterator[None]:
        """Give `files` their content in `commit`, unless the block fails."""
        with (
            swapping(self.staging) as tree,
            self._spare_index() as git,
            swapping(self.folder / "swap-tmp") as index,
        ):
            before = _tags(git, list(files))
            if files:
                git("reset", "--quiet", commit, "--", *files)
            after = _tags(git, list(files))
            for path, file in files.items():
                # A sparse checkout leaves out what is outside its cone.
                if after.get(path) != "S" or os.path.lexists(self.root / path):
                    tree.write(self.root / path, file)
            tree.commit()
            if assumed := [path for path in after if before.get(path, "").islower()]:
                git("update-index", "--assume-unchanged", "--", *assumed)
            if files:
                git.attempt("update-index", "-q", "--refresh")
                index.link(Path(git.env["GIT_INDEX_FILE"]), self.index)
                index.commit()
            yield
        for path, file in files.items():
            if file is None:
                prune_folders((self.root / path).parent, self.root)

    def _save(self, record: Record) -> None:
        self.folder.mkdir(exist_ok=True)
        replace_file(self.folder / "record.json", dump_record(asdict(record)))
        self.record = record


def _tags(git: Git, paths: Sequence[str]) -> dict[str, str]:
    """H for a plain file, S for skip-worktree, and lower case for assume-unchanged."""
    listing = git("ls-files", "-v", "-z", "--", *paths) if paths else ""
    return {entry[2:]: entry[0] for entry in listing.split("\0") if entry}


@contextmanager
def _signals_held() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM, for git too: cut short, it leaves a ref locked."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
