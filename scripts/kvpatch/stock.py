"""A pristine release as a cached git repository, and trees laid down from it."""

import os
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvpatch.errors import BadSeries, Conflict, note
from kvpatch.fetch import sdist_path
from kvpatch.files import cached, empty_folder, locked, temp_path
from kvpatch.git import AUTHOR_EMAIL, AUTHOR_NAME, Git, complaint
from kvpatch.pins import Pin
from kvpatch.series import Patch

BRANCH = "patched"
STOCK = "refs/tags/stock"


def stock_repo(pin: Pin) -> Path:
    """Return a bare repository whose tag `stock` is the pin's sdist."""

    def write(repo: Path) -> None:
        sdist, git = sdist_path(pin), Git(repo)
        note(f"unpacking {sdist.name}")
        repo.mkdir()
        git("init", "--quiet", "--bare", "--template=")
        git("config", "pack.compression", "1")
        commit = b"".join(_as_commit(sdist, pin.version))
        git("fast-import", "--quiet", "--done", "--depth=0", stdin=commit)

    return cached("stock", pin.version, pin.sha256, write)


def _as_commit(sdist: Path, version: str) -> Iterator[bytes]:
    """Yield the sdist as one commit for `git fast-import`, ignored files and all."""

    def with_data(command: str, data: bytes) -> bytes:
        return os.fsencode(f"{command}\ndata {len(data)}\n") + data + b"\n"

    committer = f"committer {AUTHOR_NAME} <{AUTHOR_EMAIL}> 1767225600 +0000"
    yield with_data(f"commit {STOCK}\n{committer}", f"vLLM {version}\n".encode())
    with tarfile.open(sdist) as tar:
        for member in tar:
            path = member.name.partition("/")[2]
            if member.issym():
                yield with_data(f"M 120000 inline {path}", os.fsencode(member.linkname))
            elif file := tar.extractfile(member):
                mode = "100755" if member.mode & 0o100 else "100644"
                yield with_data(f"M {mode} inline {path}", file.read())
    yield b"done\n"


def commit_series(git: Git, patches: Sequence[Patch], base: str = STOCK) -> str:
    """Commit the patches on top of `base`, moving no ref and touching no file."""
    index = git.path("kvpatch-index")
    index.with_suffix(".lock").unlink(missing_ok=True)
    git = git.with_env(GIT_INDEX_FILE=str(index))
    tip = git("rev-parse", base)
    try:
        git("read-tree", tip)
        for patch in patches:
            result = git.attempt(
                "apply", "--cached", "--whitespace=nowarn", stdin=patch.data
            )
            if result.returncode:
                raise BadSeries(
                    f"{patch.path} does not apply ({complaint(result)}): "
                    "mend the patch or its place in the series"
                )
            message = patch.message_with(f"Patch-Name: {patch.name}").encode()
            tip = git("commit-tree", git("write-tree"), "-p", tip, stdin=message)
    finally:
        index.unlink(missing_ok=True)
    return tip


def lay_down(pin: Pin, dest: Path, patches: Sequence[Patch] = ()) -> Path:
    """Make `dest` a git tree of the release plus `patches`, one commit each.

    For trees that nobody edits: changes to tracked files in `dest` are lost.
    Untracked files, such as built kernels, stay.
    """
    dest = dest.absolute()
    dest.parent.mkdir(parents=True, exist_ok=True)
    with locked(dest.parent):
        git = open_tree(pin, dest)
        git("checkout", "--quiet", "--force", "-B", BRANCH, commit_series(git, patches))
    return dest


def open_tree(pin: Pin, dest: Path) -> Git:
    """Return the tree at `dest`, created as stock if absent. Lock its parent first."""
    if (dest / ".git").exists():
        return Git(dest)
    if dest.exists() and any(dest.iterdir()):
        raise Conflict(f"{dest} is not a tree that kvpatch made: move it away")
    repo = stock_repo(pin)
    note(f"laying down {dest}")
    temp = empty_folder(temp_path(dest))
    git = Git(temp)
    git("clone", "--quiet", "--no-checkout", "--template=", repo, ".")
    git("remote", "remove", "origin")
    git("config", "core.autocrlf", "false")
    (temp / ".git/info").mkdir(exist_ok=True)
    (temp / ".git/info/attributes").write_text("* -text\n")
    git("checkout", "--quiet", "-B", BRANCH, STOCK)
    os.rename(temp, dest)
    return Git(dest)
