"""Where the rig finds the project and keeps what it builds."""

from pathlib import Path

from kvpatch.files import cache_dir

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "scripts"
# Disposable trees and logs. What outlives a clone goes in the cache.
SCRATCH = ROOT / ".work" / "rig"


def bytecode_dir() -> Path:
    return cache_dir() / "bytecode"
