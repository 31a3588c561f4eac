"""`import` and `export`: between patches/v<pin> and the commits in .work/v<pin>."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from kvpatch import tables
from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.files import locked, replace_file
from kvpatch.git import Git, scratch_repo
from kvpatch.pins import Pin
from kvpatch.series import NAME, Patch, name_of, parse_patch, read_series, split_name
from kvpatch.stock import BRANCH, STOCK, commit_series, open_tree

_FORMAT_PATCH = (
    *("format-patch", "-1", "--stdout", "--keep-subject", "--zero-commit"),
    *("--no-signature", "--full-index", "--no-renames"),
)


@dataclass(frozen=True)
class _Sync:
    """The tree's HEAD and the series' digest when they last agreed."""

    commit: str
    digest: str


def _digest(patches: list[Patch]) -> str:
    listing = [(p.name, hashlib.sha256(p.data).hexdigest()) for p in patches]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def _last_sync(git: Git) -> _Sync:
    try:
        return _Sync(**json.loads(git.path("kvpatch-sync").read_bytes()))
    except FileNotFoundError:
        return _Sync(git("rev-parse", STOCK), _digest([]))


def _mark_synced(git: Git, patches: list[Patch]) -> None:
    sync = _Sync(git("rev-parse", "HEAD"), _digest(patches))
    replace_file(git.path("kvpatch-sync"), json.dumps(asdict(sync)).encode())


def _refuse_operation(git: Git) -> None:
    if operation := git.operation():
        raise KvpatchError(
            Exit.CONFLICT,
            f"{git.cwd} is in the middle of `git {operation}`: "
            "finish it with --continue, or give up with --abort",
        )


def import_series(pin: Pin, *, force: bool = False) -> Path:
    """Bring .work/v<pin> up to date with the series, and return it.

    Work that was not exported stays unless `force` is set: it is kept if the
    series has not changed, and is an error if it has.
    """
    patches = read_series(pin)
    tree = pin.work_tree
    tree.parent.mkdir(exist_ok=True)
    with locked(tree.parent):
        git = open_tree(pin, tree)
        if force and (operation := git.operation()):
            git(operation, "--quit")
        _refuse_operation(git)
        sync, head = _last_sync(git), git("rev-parse", "HEAD")
        edited = bool(git.edited_files())
        if sync.digest == _digest(patches) and not force:
            if edited or head != sync.commit:
                note(f"{tree} has work that is not exported; leaving it as it is")
            return tree
        tip = commit_series(git, patches)
        commits = {head, git.resolve(f"refs/heads/{BRANCH}")}
        if not force and (edited or commits - {sync.commit, tip, None}):
            raise KvpatchError(
                Exit.CONFLICT,
                f"{pin.folder} has changed, but {tree} has work that is not exported: "
                "save it on a branch, then discard it with `kvpatch import --force`",
            )
        git("checkout", "--quiet", *["--force"] * force, "-B", BRANCH, tip)
        _mark_synced(git, patches)
    return tree


def export_series(pin: Pin, *, check: bool = False, force: bool = False) -> list[Path]:
    """Write the commits in .work/v<pin> as the series; return the files that change.

    With `check`, nothing is written.
    """
    tree = pin.work_tree
    if not (tree / ".git").exists():
        raise KvpatchError(
            Exit.USAGE,
            f"{tree} does not exist: run `kvpatch import --pin {pin.version}` first",
        )
    with locked(tree.parent):
        git = Git(tree)
        _refuse_operation(git)
        if git.edited_files():
            note(f"{tree} has uncommitted edits, which are not exported")
        patches = _format_commits(git, pin.folder)
        changes = _changes(pin.folder, patches)
        if check:
            return list(changes)
        if (
            changes
            and not force
            and _last_sync(git).digest != _digest(read_series(pin))
        ):
            raise KvpatchError(
                Exit.CONFLICT,
                f"{pin.folder} has changed since the last import: "
                "overwrite that change with `kvpatch export --force`",
            )
        pin.folder.mkdir(exist_ok=True)
        for path, data in changes.items():
            if data is None:
                path.unlink()
            else:
                replace_file(path, data)
        _mark_synced(git, patches)
    return list(changes)


def _format_commits(git: Git, folder: Path) -> list[Patch]:
    """Turn stock..HEAD into patches that depend on trees and messages alone."""
    if git("rev-list", "--merges", f"{STOCK}..HEAD"):
        raise KvpatchError(
            Exit.CONFLICT, f"{git.cwd} has merge commits: run `git rebase stock` there"
        )
    commits = git("rev-list", "--reverse", f"{STOCK}..HEAD").split()
    patches: dict[str, Patch] = {}
    with scratch_repo(git.path("objects")) as clean:
        for commit in commits:
            name, message = split_name(clean("log", "-1", "--format=%B", commit))
            subject = message.partition("\n")[0]
            problem = None
            if subject.startswith(("fixup!", "squash!", "amend!")):
                problem = "is not folded in: run `git rebase -i --autosquash stock`"
            elif name is None or not NAME.fullmatch(name):
                problem = "needs a last line such as `Patch-Name: my-fix`: reword it"
            elif name in patches:
                problem = f"repeats the name {name}: squash or rename it"
            elif not clean("diff-tree", f"{commit}^", commit):
                problem = "changes nothing: drop it"
            else:
                plain = clean(
                    *("commit-tree", f"{commit}^{{tree}}", "-p", f"{commit}^"),
                    stdin=clean.raw("stripspace", stdin=message.encode()),
                )
                data = clean.raw(*_FORMAT_PATCH, plain)
                patches[name] = parse_patch(folder / f"{name}.patch", data)
                if patches[name].message.split() != message.split():
                    problem = "has a line that git am reads as a diff: indent it"
                elif late := set(patches[name].requires) - set(patches):
                    problem = f"requires {min(late)}, which is not before it: reword it"
            if problem:
                raise KvpatchError(
                    Exit.CONFLICT,
                    f'commit {commit[:10]} "{subject}" in {git.cwd} {problem}',
                )
    return list(patches.values())


def _changes(folder: Path, patches: list[Patch]) -> dict[Path, bytes | None]:
    """Return the new content of each file that must change; None deletes it."""
    series = folder / "series"
    comments: dict[str, list[str]] = {}
    pending: list[str] = []
    for line in tables.read_lines(series):
        pending.append(line)
        if row := tables.content(line):
            comments[name_of(row)], pending = pending, []

    changes: dict[Path, bytes | None] = {
        patch.path: patch.data
        for patch in patches
        if not patch.path.exists() or patch.path.read_bytes() != patch.data
    }
    names = [patch.name for patch in patches]
    if names != list(comments):
        # Each name keeps the comments above and beside it.
        lines = [line for n in names for line in comments.get(n, [f"{n}.patch"])]
        changes[series] = "".join(f"{line}\n" for line in lines + pending).encode()
    for name in comments:
        path = folder / f"{name}.patch"
        if name not in names and NAME.fullmatch(name) and path.exists():
            changes[path] = None
    return changes
