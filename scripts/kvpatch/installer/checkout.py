"""Patch a git checkout of vLLM: one commit a patch.

The commits are made aside. Then the files, the index and last the branch move to
them, after a note in .git/kvpatch that lets the next run undo a move cut short.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.files import replace_file
from kvpatch.git import AUTHOR_EMAIL, AUTHOR_NAME, Git
from kvpatch.installer.outcome import Outcome
from kvpatch.installer.record import dump_record, load_record
from kvpatch.installer.sandbox import (
    Files,
    Sandbox,
    changed_files,
    files_at,
    read_file,
    sandbox,
    stage,
)
from kvpatch.installer.survey import State, Survey, survey
from kvpatch.installer.swap import prune_folders, require_writable, swapping
from kvpatch.pins import Pin
from kvpatch.series import Patch
from kvpatch.target import Target

_PROJECT = {"NAME": AUTHOR_NAME, "EMAIL": AUTHOR_EMAIL}


@dataclass(frozen=True)
class Record:
    pins: dict[str, str] = field(default_factory=dict)
    """The pin behind each commit that `apply` made."""
    moving: list[str] = field(default_factory=list)
    """The old and the new HEAD, while a move is under way."""

    @staticmethod
    def parse(fields: dict[str, Any]) -> "Record":
        return Record(dict(fields["pins"]), list(fields["moving"]))


class Checkout:
    """One run's view of the repository. Create it while holding the target's lock."""

    def __init__(self, target: Target) -> None:
        self.root = target.root
        self.git = Git(target.root, isolated=False)
        self.folder = self.git.path("kvpatch")
        self.index = self.folder.with_name("index")
        self.staging = self.root / ".kvpatch-tmp"
        self.record = load_record(self.folder / "record.json", Record.parse) or Record()
        self.head = self.git("rev-parse", "--verify", "HEAD")
        self.interrupted = self.staging.exists()

    def recorded_pin(self) -> str | None:
        """Return the pin that `apply` last used on this branch."""
        for commit, pin in reversed(self.record.pins.items()):
            found = self.git.attempt("merge-base", "--is-ancestor", commit, self.head)
            if found.returncode == 0:
                return pin
        return None

    @contextmanager
    def _sandbox(self, pin: Pin, series: Sequence[Patch]) -> Iterator[Sandbox]:
        with sandbox(pin, series, self.git.path("objects")) as box:
            yield box

    def _store(self, box: Sandbox, commit: str, edited: Sequence[str] = ()) -> str:
        files = files_at(self.git, commit, box.paths(*box.series))
        files |= {path: read_file(self.root / path) for path in edited if path in files}
        return box.store(files)

    def status(
        self, pin: Pin, series: Sequence[Patch], wanted: Sequence[Patch]
    ) -> Survey:
        with self._sandbox(pin, series) as box:
            tree = self._store(box, self.head, self.git.edited_files())
            return survey(box, tree, wanted, checkout=True)

    def apply(
        self,
        pin: Pin,
        series: Sequence[Patch],
        wanted: Sequence[Patch],
        *,
        dry_run: bool = False,
        signoff: bool = False,
    ) -> Outcome:
        self._prepare(dry_run)
        sign = self._signoff_line() if signoff else ""
        with self._sandbox(pin, series) as box:
            tree = self._store(box, self.head)
            plan = survey(box, tree, wanted, checkout=True)
            for verdict in plan.having(State.CONFLICTING):
                raise KvpatchError(
                    Exit.CONFLICT,
                    f"{verdict.patch.name} {verdict.detail} in {self.root}: choose "
                    "other patches with --only, or merge it by hand with "
                    f"`git am -3 -k '{verdict.patch.path}'`",
                )
            steps = []
            for verdict in plan.having(State.ABSENT):
                message = verdict.patch.message_with(sign)
                steps.append((message, box.changes(tree, verdict.tree)))
                tree = verdict.tree
        files = sorted({path for _, changes in steps for path in changes})
        self._require_room(files)
        if steps and not dry_run:
            commits = self._commit(self.head, steps, as_project=True)
            self._move(commits[-1], dict.fromkeys(commits, pin.version))
        return Outcome(plan.names(State.ABSENT), plan.names(State.APPLIED), files)

    def revert(
        self, pin: Pin, series: Sequence[Patch], *, dry_run: bool = False
    ) -> Outcome:
        """Drop our commits from the tip; undo those further down with new commits."""
        self._prepare(dry_run)
        base = self.head
        while base in self.record.pins and not self._is_published(base):
            base = self.git("rev-parse", f"{base}^")
        dropped = self._subjects(f"{base}..{self.head}")
        committed = self._subjects(base)
        undone = [patch.name for patch in series if _untagged(patch.subject) in dropped]
        steps, left = [], []
        with self._sandbox(pin, series) as box:
            tree = self._store(box, base)
            for verdict in reversed(survey(box, tree, series, checkout=True).verdicts):
                patch = verdict.patch
                if verdict.state is State.ABSENT:
                    continue
                if _untagged(patch.subject) not in committed:
                    left += [patch.name] * (verdict.state is State.APPLIED)
                    continue
                attempt = box.attempt(tree, patch, reverse=True, three_way=True)
                if attempt.tree is None:
                    raise KvpatchError(
                        Exit.CONFLICT,
                        f"later commits changed the lines of {patch.name} in "
                        f"{attempt.trouble}: undo it by hand with `git revert`",
                    )
                if changes := box.changes(tree, attempt.tree):
                    steps.append((f'Revert "{patch.subject}"\n', changes))
                    undone.append(patch.name)
                tree = attempt.tree
        files = {path for _, changes in steps for path in changes}
        files.update(changed_files(self.git, self.head, base))
        self._require_room(sorted(files))
        if (steps or base != self.head) and not dry_run:
            self._move([base, *self._commit(base, steps, as_project=False)][-1], {})
        in_order = [patch.name for patch in series if patch.name in undone]
        return Outcome(in_order, left[::-1], sorted(files))

    def _is_published(self, commit: str) -> bool:
        return bool(self.git("for-each-ref", "--contains", commit, "refs/remotes"))

    def _subjects(self, commits: str) -> list[str]:
        """Return the subjects of the project's commits, however they got here."""
        author = f"--author=<{AUTHOR_EMAIL}>"
        log = self.git("rev-list", "-F", author, "--format=%s", commits, "--")
        return [_untagged(line) for line in log.splitlines()]

    def _prepare(self, dry_run: bool) -> None:
        """Undo a move that was cut short, then insist on a clean checkout."""
        self.git.refuse_operation()
        if (lock := self.index.with_suffix(".lock")).exists():
            raise KvpatchError(
                Exit.CONFLICT,
                f"{lock} exists: wait for the other git, or delete it if none runs",
            )
        half_moved = self._half_moved()
        if (self.record.moving or self.interrupted) and not dry_run:
            note("tidying up after a run that was cut short")
            with self._switching(half_moved, self.head):
                pass
            self._save(replace(self.record, moving=[]))
        if edited := sorted(set(self.git.edited_files()) - set(half_moved)):
            raise KvpatchError(
                Exit.CONFLICT,
                f"{self.root} has uncommitted changes ({edited[0]}): "
                "commit or stash them first",
            )

    def _half_moved(self) -> Files:
        """Return HEAD's content for the files of a cut move that nobody has edited."""
        if self.record.moving[:1] != [self.head]:
            return {}
        if not self.git.resolve(f"{self.record.moving[1]}^{{commit}}"):
            return {}
        new = changed_files(self.git, self.head, self.record.moving[1], smudge=True)
        old = files_at(self.git, self.head, list(new), smudge=True)
        return {
            path: file
            for path, file in old.items()
            if read_file(self.root / path) in (file, new[path])
        }

    def _require_room(self, paths: Sequence[str]) -> None:
        if not paths:
            return
        tracked = self.git("ls-tree", "-z", "--name-only", self.head, "--", *paths)
        for path in sorted(set(paths) - {*tracked.split("\0"), *self._half_moved()}):
            if os.path.lexists(self.root / path):
                raise KvpatchError(
                    Exit.CONFLICT,
                    f"the untracked file {self.root / path} is in the way: move it",
                )
        require_writable([self.folder, self.staging, *(self.root / p for p in paths)])

    def _identity(self) -> str | None:
        result = self.git.attempt(
            "-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT"
        )
        return result.stdout.decode().rsplit(" ", 2)[0] or None

    def _signoff_line(self) -> str:
        if identity := self._identity():
            return f"Signed-off-by: {identity}"
        raise KvpatchError(
            Exit.USAGE,
            "--signoff needs your name: set user.name and user.email with `git config`",
        )

    def _commit(
        self, parent: str, steps: Sequence[tuple[str, Files]], as_project: bool
    ) -> list[str]:
        """Make a chain of commits that no ref points to yet."""
        roles = ["AUTHOR"] * as_project if self._identity() else ["AUTHOR", "COMMITTER"]
        env = {f"GIT_{r}_{key}": v for r in roles for key, v in _PROJECT.items()}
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
                    stdin=message.encode(),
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
        with self._switching(files, new):
            self.git("update-ref", "-m", "kvpatch", "HEAD", new, self.head)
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
            for path, file in files.items():
                tree.write(self.root / path, file)
            tree.commit()
            if files:
                git("reset", "--quiet", commit, "--", *files)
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


def _untagged(subject: str) -> str:
    """Drop tags such as [Bugfix], as `git am` does without -k."""
    return re.sub(r"^(\[[^]]*\]\s*)+", "", subject)
