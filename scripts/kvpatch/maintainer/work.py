"""`import` and `export`: between patches/v<pin> and the commits in .work/v<pin>."""

import hashlib
import json
import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from kvpatch.errors import Conflict, UsageError, note
from kvpatch.files import locked, replace_file
from kvpatch.git import Git, scratch_repo
from kvpatch.maintainer.overview import overview_changes
from kvpatch.maintainer.storage import Changes, choose_file, series_changes
from kvpatch.pins import Pin, patches_dir
from kvpatch.series import NAME, Patch, parse_patch, read_series, split_name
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
    except (FileNotFoundError, ValueError, TypeError):
        return _Sync(git("rev-parse", STOCK), _digest([]))


def _mark_synced(git: Git, patches: list[Patch]) -> None:
    sync = _Sync(git("rev-parse", "HEAD"), _digest(patches))
    replace_file(git.path("kvpatch-sync"), json.dumps(asdict(sync)).encode())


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
        git.refuse_operation()
        sync, head = _last_sync(git), git("rev-parse", "HEAD")
        edited = bool(git.edited_files())
        if sync.digest == _digest(patches) and not force:
            if edited or head != sync.commit:
                note(f"{tree} has work that is not exported; leaving it as it is")
            return tree
        tip = commit_series(git, patches)
        commits = {head, git.resolve(f"refs/heads/{BRANCH}")}
        if not force and (edited or commits - {sync.commit, tip, None}):
            raise Conflict(
                f"{pin.folder} has changed, but {tree} has work that is not exported: "
                "save it on a branch, then discard it with "
                f"`kvpatch import --pin {pin.version} --force`"
            )
        git("checkout", "--quiet", *["--force"] * force, "-B", BRANCH, tip)
        _mark_synced(git, patches)
    return tree


def export_series(
    pin: Pin, *, check: bool = False, force: bool = False, share: bool = False
) -> list[Path]:
    """Write the commits in .work/v<pin> as the series; return the files that change.

    With `check`, nothing is written. With `share`, a fixes-only release gives up
    each file of its own for which another release's will do.
    """
    tree = pin.work_tree
    if not (tree / ".git").exists():
        raise UsageError(
            f"{tree} does not exist: run `kvpatch import --pin {pin.version}` first"
        )
    with locked(tree.parent):
        git = Git(tree)
        git.refuse_operation()
        if git.edited_files():
            note(f"{tree} has uncommitted edits, which are not exported")
        patches = _format_commits(git, pin, share)
        changes = series_changes(pin.folder, patches)
        if check:
            return list(changes or overview_changes(pin, git))
        if (
            changes
            and not force
            and _last_sync(git).digest != _digest(read_series(pin))
        ):
            raise Conflict(
                f"{pin.folder} has changed since the last import: "
                "overwrite that change with "
                f"`kvpatch export --pin {pin.version} --force`"
            )
        _write(changes)
        for path in changes:
            if path.parent != pin.folder and path.suffix == ".patch":
                note(f"other releases keep the old text of {path.stem}, in {path}")
        _mark_synced(git, patches)
        overview = overview_changes(pin, git)
        _write(overview)
    return [*changes, *overview]


def scripts_test(*options: str) -> bool:
    """Whether it passes. Its output goes to stderr: stdout holds only our result."""
    script = str(patches_dir().parent / "scripts/test")
    return subprocess.run([sys.executable, script, *options], stdout=2).returncode == 0


def _write(changes: Changes) -> None:
    for path, data in changes.items():
        if data is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, data)


def _format_commits(git: Git, pin: Pin, share: bool) -> list[Patch]:
    """Turn stock..HEAD into patches that depend on trees and messages alone."""
    if git("rev-list", "--merges", f"{STOCK}..HEAD"):
        raise Conflict(f"{git.cwd} has merge commits: run `git rebase stock` there")
    commits = git("rev-list", "--reverse", f"{STOCK}..HEAD").split()
    patches: dict[str, Patch] = {}
    with scratch_repo(git.path("objects")) as clean:
        for commit in commits:
            name, message = split_name(clean.log("%B", "-1", commit)[0])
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
                patches[name] = parse_patch(pin.folder / f"{name}.patch", data)
                if patches[name].message.split() != message.split():
                    problem = "has a line that git am reads as a diff: indent it"
                elif late := set(patches[name].requires) - set(patches):
                    problem = f"requires {min(late)}, which is not before it: reword it"
                fits = partial(_makes, clean, commit)
                patches[name] = choose_file(pin, patches[name], fits, share)
            if problem:
                raise Conflict(
                    f'commit {commit[:10]} "{subject}" in {git.cwd} {problem}'
                )
    return list(patches.values())


def _makes(git: Git, commit: str, patch: Patch) -> bool:
    """Whether the patch turns the commit's parent into its tree."""
    git("read-tree", f"{commit}^")
    git.attempt("apply", "--cached", stdin=patch.data)
    return git.attempt("diff-index", "--cached", "--quiet", commit).returncode == 0
