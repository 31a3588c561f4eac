"""Where the rig finds the project and keeps what it builds."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from kvpatch import files

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "scripts"
# Disposable trees and logs. What outlives a clone goes in the cache.
SCRATCH = ROOT / ".work" / "rig"


def cache_dir() -> Path:
    """Return kvpatch's cache folder, which the rig shares."""
    return files.cache_dir()


def bytecode_dir() -> Path:
    return cache_dir() / "bytecode"


def cached(kind: str, name: str, recipe: object, write: Callable[[Path], None]) -> Path:
    """Return the folder that `write` makes in the cache, once for each `recipe`."""
    key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
    folder = cache_dir() / kind / f"{name}-{key[:12]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(folder.parent):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                write(Path(scratch, name))
                Path(scratch, name).rename(folder)
    return folder
