"""Where the rig finds the project and keeps what it builds."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "scripts"
WORK = ROOT / ".work"


def cache_dir() -> Path:
    """The folder for everything that outlives a clone."""
    if chosen := os.environ.get("KVPATCH_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvpatch"
