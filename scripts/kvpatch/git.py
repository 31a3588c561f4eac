"""Run git, with or without the user's configuration."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from kvpatch.errors import Conflict, Unavailable

AUTHOR_NAME = "vllm-kv-patches"
AUTHOR_EMAIL = "vllm-kv-patches@example.invalid"
PROJECT = {"NAME": AUTHOR_NAME, "EMAIL": AUTHOR_EMAIL}
_FIXED = PROJECT | {"DATE": "2026-01-01T00:00:00+0000"}

_ISOLATED = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "HOME": os.devnull,
    "XDG_CONFIG_HOME": os.devnull,
    **{f"GIT_{r}_{k}": _FIXED[k] for r in ("AUTHOR", "COMMITTER") for k in _FIXED},
}
# Hooks and `git rebase --exec` export these, and they would override `cwd`.
_LOCATION = {
    "GIT_DIR",
    "GIT_COMMON_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_PREFIX",
}
_OPERATIONS = {
    "rebase-merge": "rebase",
    "rebase-apply/applying": "am",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}


@cache
def _require_git(search_path: str | None) -> None:
    program = shutil.which("git", path=search_path)
    if program is None:
        raise Unavailable(
            "git is not on PATH: install it (apt-get install git) and run again"
        )
    banner = subprocess.run([program, "version"], capture_output=True, text=True).stdout
    # Older ones can't merge a patch without a work tree.
    if tuple(map(int, re.findall(r"\d+", banner)[:2])) < (2, 32):
        raise Unavailable(f"{banner.strip()} is too old: install 2.32 or later")


def complaint(result: "subprocess.CompletedProcess[bytes]") -> str:
    """Return the line of a failed git's output that best says why it failed."""
    lines = result.stderr.decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if line.startswith(("error:", "fatal:"))]
    return (errors or lines or [f"exit status {result.returncode}"])[0]


@dataclass(frozen=True)
class Git:
    """git, run in one folder.

    With `isolated`, no setting of the user's reaches it and it commits as the
    project at a fixed date, so equal inputs give equal commits.
    """

    cwd: Path
    isolated: bool = True
    env: Mapping[str, str] = field(default_factory=dict)

    def with_env(self, **env: str) -> "Git":
        return replace(self, env={**self.env, **env})

    def environment(self) -> dict[str, str]:
        _require_git(os.environ.get("PATH"))
        if self.isolated:
            env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
            env |= _ISOLATED
        else:
            env = {k: v for k, v in os.environ.items() if k not in _LOCATION}
        return {**env, "LC_ALL": "C", "GIT_LITERAL_PATHSPECS": "1", **self.env}

    def attempt(
        self, *args: str | Path, stdin: bytes = b""
    ) -> "subprocess.CompletedProcess[bytes]":
        """Run a command that may fail."""
        return subprocess.run(
            ["git", *args],
            cwd=self.cwd,
            env=self.environment(),
            input=stdin,
            capture_output=True,
        )

    def raw(self, *args: str | Path, stdin: bytes = b"") -> bytes:
        """Run a command that must succeed, and return its output untouched."""
        result = self.attempt(*args, stdin=stdin)
        if result.returncode:
            raise Unavailable(
                f"git {args[0]} failed in {self.cwd} ({complaint(result)}): "
                "mend that and run again"
            )
        return result.stdout

    def __call__(self, *args: str | Path, stdin: bytes = b"") -> str:
        return os.fsdecode(self.raw(*args, stdin=stdin)).rstrip("\n")

    def log(self, form: str, *args: str) -> list[str]:
        """Return `form` for each commit, as text whatever the locale."""
        options = ("-z", "--no-show-signature", "--encoding=UTF-8", f"--format={form}")
        listing = self.raw("log", *options, *args, "--")
        return listing.decode(errors="replace").split("\0")[:-1]

    def resolve(self, revision: str) -> str | None:
        result = self.attempt("rev-parse", "--quiet", "--verify", revision)
        return result.stdout.decode().strip() or None

    def path(self, name: str) -> Path:
        """Return the place of `name` in the git folder."""
        return self.cwd / self("rev-parse", "--git-path", name)

    def operation(self) -> str | None:
        """Return the git command that is waiting for --continue, if any."""
        folder = Path(self("rev-parse", "--absolute-git-dir"))
        return next((v for k, v in _OPERATIONS.items() if (folder / k).exists()), None)

    def refuse_operation(self) -> None:
        if operation := self.operation():
            raise Conflict(
                f"{self.cwd} is in the middle of `git {operation}`: "
                "finish it with --continue, or give up with --abort"
            )

    def refuse_edits(self, besides: Collection[str] = ()) -> None:
        if edited := sorted(set(self.edited_files()).difference(besides)):
            raise Conflict(
                f"{self.cwd} has uncommitted changes ({edited[0]}): "
                "commit or stash them first"
            )

    def unmerged_files(self) -> list[str]:
        return self("diff", "--name-only", "--diff-filter=U").splitlines()

    def edited_files(self) -> list[str]:
        """Return the tracked files that differ from HEAD."""
        status = self.with_env(GIT_OPTIONAL_LOCKS="0")(
            "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no"
        )
        return [entry[3:] for entry in status.split("\0") if entry]


@contextmanager
def scratch_repo(*borrow: Path) -> Iterator[Git]:
    """Yield an empty, isolated repository that reads the object folders `borrow`."""
    with tempfile.TemporaryDirectory(prefix="kvpatch-") as folder:
        git = Git(Path(folder))
        git("init", "--quiet", "--template=")
        (git.cwd / ".git/objects/info/alternates").write_bytes(
            b"".join(os.fsencode(path.absolute()) + b"\n" for path in borrow)
        )
        yield git
