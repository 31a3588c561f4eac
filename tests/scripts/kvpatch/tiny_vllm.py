"""A tiny stand-in for vLLM, a series for it, and helpers to look at trees."""

import base64
import hashlib
import io
import os
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
VERSION = "1.0.0"
NAMES = ["fix-core", "fix-pool", "feature"]
LONG_SUBJECT = "[Bugfix] Mend the pool’s naïve count, in a subject that git has to fold"


def lines(prefix, **changed):
    """Thirty assignments, with `changed` giving other values to some."""
    names = (f"{prefix}{number}" for number in range(30))
    return "".join(f"{name} = {changed.get(name, 0)}\n" for name in names)


STOCK = {
    ".gitignore": "_version.py\n__pycache__/\n",
    "vllm/__init__.py": "raise ImportError('kvpatch must not import vLLM')\n",
    "vllm/_version.py": f"__version__ = version = '{VERSION}'\n",
    "vllm/core.py": lines("a"),
    "vllm/pool.py": lines("b"),
    "tests/test_core.py": lines("t"),
    "docs/pool.md": lines("d"),
}
# `feature` rewrites the very line that `fix-core` changes, and adds a package.
PATCHES = {
    "fix-core": (
        (
            "[Bugfix][Core] Mend the core\n\nWhy.\n\n"
            "Severity: wrong-output\nUpstream-Status: Pending"
        ),
        {"vllm/core.py": lines("a", a10=1), "tests/test_core.py": lines("t", t5=1)},
    ),
    "fix-pool": (
        (
            f"{LONG_SUBJECT}\n\nWhy.\n\nSeverity: crash\n"
            "Upstream-Status: Fixed upstream in 1.1.0\nReplaces: old-pool, old-both"
        ),
        {"vllm/pool.py": lines("b", b10=1), "docs/pool.md": lines("d", d5=1)},
    ),
    "feature": (
        (
            "[Core] Add a feature\n\nWhy.\n\nSeverity: feature\n"
            "Upstream-Status: Pending\nReplaces: old-both\nRequires: fix-core"
        ),
        {
            "vllm/core.py": lines("a", a10=2, a25=2),
            "vllm/fine/__init__.py": "FINE = True\n",
            "tests/test_fine.py": "assert True\n",
        },
    ),
}
PATCHED = STOCK | {k: v for _, files in PATCHES.values() for k, v in files.items()}
SUBJECTS = [message.partition("\n")[0] for message, _ in PATCHES.values()]


def git(repo, *args):
    command = ["git", "-C", repo, *args]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def write(root, files):
    """Write files as an installer does: as new inodes."""
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).unlink(missing_ok=True)
        (root / path).write_text(text)


def commit(repo, message, files):
    write(repo, files)
    git(repo, "add", "--force", *files)
    git(repo, "commit", "--quiet", "-m", message)
    return git(repo, "rev-parse", "HEAD")


def code(files):
    return {path: text for path, text in files.items() if path.startswith("vllm/")}


def install(site, files=STOCK, version=VERSION):
    """Lay out `files` as pip would, leaving alone whatever pip doesn't know."""
    files = code(files) | {"vllm/_version.py": f"__version__ = version = '{version}'\n"}
    for old in site.glob("vllm-*.dist-info"):
        old.rename(site / f"vllm-{version}.dist-info")
    record = ""
    for path, text in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest())
        record += f"{path},sha256={digest.decode().rstrip('=')},{len(text)}\n"
    info = f"vllm-{version}.dist-info"
    metadata = f"Name: vllm\nVersion: {version}\n"
    write(site, files | {f"{info}/RECORD": record, f"{info}/METADATA": metadata})
    return site


def sdist(version, files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for path, text in files.items():
            member = tarfile.TarInfo(f"vllm-{version}/{path}")
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def snapshot(root):
    """Every file's mode and bytes, and every folder, outside .git."""
    found = {}
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name != ".git"]
        for path in (Path(folder, name) for name in subfolders + names):
            data = path.read_bytes() if path.is_file() else None
            found[str(path.relative_to(root))] = (path.stat().st_mode, data)
    return found


def holds(root, files):
    return all((root / path).read_text() == text for path, text in files.items())
