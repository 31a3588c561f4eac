"""Start a new pin from an existing series."""

import re
from dataclasses import dataclass, replace

from kvpatch.errors import Conflict, Unavailable, UsageError
from kvpatch.fetch import fetch_release, sha256_of
from kvpatch.files import locked, read_lines, replace_file
from kvpatch.git import Git, complaint
from kvpatch.pins import Pin, all_pins
from kvpatch.series import read_series, split_name
from kvpatch.stock import BRANCH, STOCK, commit_series, open_tree, stock_repo


@dataclass(frozen=True)
class Rebase:
    stopped_at: str | None
    """The patch that is in conflict, if the rebase is waiting."""
    conflicts: list[str]
    dropped: list[str]
    """The patches so far that git dropped: the release has their very change."""


def start_pin(old: Pin, version: str, sha256: str | None = None) -> Pin:
    """Add a pin with no patches yet, and lay down its tree as stock."""
    version = version.removeprefix("v")
    if not re.fullmatch(r"\d[\w.]*", version):
        raise UsageError(f"{version!r} is no version: write it as 0.36.0")
    new = replace(old, version=version, folder=old.folder.with_name(f"v{version}"))
    tree = new.work_tree
    if read_series(new):
        raise UsageError(f"{new.folder} already has a series: edit it in {tree}")
    listed = next((pin for pin in all_pins() if pin.version == version), None)
    sdist = fetch_release(version, listed.sha256 if listed else sha256)
    new = listed or replace(new, sha256=sha256_of(sdist))
    tree.parent.mkdir(exist_ok=True)
    with locked(tree.parent):
        git = open_tree(new, tree)
        moved = git.resolve("HEAD") != git.resolve(STOCK)
        if moved or git.operation() or git.edited_files():
            raise Conflict(
                f"{tree} has work in it: finish that and run `kvpatch export --pin "
                f"{version}`, or delete the folder to start again"
            )
        new.folder.mkdir(exist_ok=True)
        if not listed:
            table = new.folder.with_name("pins")
            rows = [*read_lines(table), f"{version}  {new.sha256}  {new.tier.value}"]
            replace_file(table, "".join(f"{row}\n" for row in rows).encode())
    return new


def fetch_stock(git: Git, pin: Pin) -> str:
    """Bring another pin's release into a tree's repository, and return its ref."""
    ref = f"refs/kvpatch/stock-{pin.version}"
    git("fetch", "--quiet", "--no-tags", stock_repo(pin), f"+{STOCK}:{ref}")
    return ref


def committed_names(git: Git) -> set[str | None]:
    messages = git.log("%B", f"{STOCK}..HEAD")
    return {split_name(message)[0] for message in messages}


def rebase_series(old: Pin, new: Pin) -> Rebase:
    """Run `git rebase` of the old pin's patches in the new pin's tree."""
    series = read_series(old)
    git = Git(new.work_tree)
    with locked(git.cwd.parent):
        base = fetch_stock(git, old)
        tip = commit_series(git, series, base)
        git("checkout", "--quiet", "-B", BRANCH, tip)
        result = git.attempt("rebase", "--merge", "--onto", STOCK, base)
        stopped_at = None
        if result.returncode:
            if not git.resolve("REBASE_HEAD"):
                raise Unavailable(
                    f"git rebase failed ({complaint(result)}): "
                    f"mend that, delete {git.cwd} and run again"
                )
            stopped_at = split_name(git.log("%B", "-1", "REBASE_HEAD")[0])[0]
        kept, conflicts = committed_names(git), git.unmerged_files()
    names = [patch.name for patch in series]
    done = names[: names.index(stopped_at)] if stopped_at else names
    return Rebase(stopped_at, conflicts, [name for name in done if name not in kept])
