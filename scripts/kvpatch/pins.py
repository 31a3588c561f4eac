"""The vLLM releases that have a series: the table in patches/pins."""

import os
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from kvpatch.errors import BadSeries, Unsupported, UsageError
from kvpatch.files import content, read_lines

BUNDLED = Path(__file__).resolve().parent / "patches"


class Tier(str, Enum):
    FULL = "full"
    FIXES = "fixes"


@dataclass(frozen=True)
class Pin:
    version: str
    sha256: str
    folder: Path
    """patches/v<version>, which holds `series` and the patch files."""
    tier: Tier = Tier.FULL

    @property
    def work_tree(self) -> Path:
        """.work/v<version> in the checkout that holds this pin."""
        if self.folder.parent == BUNDLED:
            raise UsageError(
                "this command edits the series: run `pip install -e .` in a clone of "
                "the project, or point KVPATCH_PATCHES at a clone's patches/"
            )
        return self.folder.parents[1] / ".work" / self.folder.name


def patches_dir() -> Path:
    """Return $KVPATCH_PATCHES, the wheel's own patches, or the checkout's."""
    if path := os.environ.get("KVPATCH_PATCHES"):
        return Path(path).resolve()
    return BUNDLED if BUNDLED.is_dir() else BUNDLED.parents[2] / "patches"


def all_pins() -> list[Pin]:
    """Return every pin, the main one first."""
    table = patches_dir() / "pins"
    pins = []
    for number, line in enumerate(read_lines(table), 1):
        if not (row := content(line)):
            continue
        match = re.fullmatch(r"(\d[\w.]*)\s+([0-9a-fA-F]{64})(?:\s+(full|fixes))?", row)
        if not match:
            raise BadSeries(
                f"{table}:{number}: write a version, a sha256 and `full` or `fixes`, "
                f"not {row!r}"
            )
        folder = table.parent / f"v{match[1]}"
        pins.append(Pin(match[1], match[2].lower(), folder, Tier(match[3] or "full")))
    if not pins:
        raise BadSeries(
            f"{table} lists no pin: point KVPATCH_PATCHES at a patches folder"
        )
    return pins


def get_pin(version: str | None = None) -> Pin:
    """Return the pin of that version, or the main pin."""
    pins = all_pins()
    for pin in pins:
        if version is None or pin.version == version.removeprefix("v"):
            return pin
    raise Unsupported(
        f"there is no series for {version}: "
        f"use --pin {' or '.join(pin.version for pin in pins)}"
    )


def release_number(version: str) -> list[int]:
    """A key that orders releases. scripts/test runs this before `packaging` exists."""
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def known_release(version: str | None) -> list[int] | None:
    """Return its number, unless it has none or is 0.1.devN, a build that saw no tag."""
    number = release_number(version or "")
    return number if number[:2] > [0, 1] else None


def nearest_pin(version: str | None) -> Pin:
    """Return the newest pin up to this version, or else the oldest."""
    pins = pins_by_age()
    if not (number := known_release(version)):
        return pins[-1]
    return [pins[0], *(p for p in pins if release_number(p.version) <= number)][-1]


def pins_by_age() -> list[Pin]:
    """Return every pin, the oldest first."""
    return sorted(all_pins(), key=lambda pin: release_number(pin.version))


def pins_near(pin: Pin) -> list[Pin]:
    """Return every pin: this one, then by distance, the newer of two first."""
    pins = pins_by_age()[::-1]
    return sorted(pins, key=lambda other: abs(pins.index(other) - pins.index(pin)))
