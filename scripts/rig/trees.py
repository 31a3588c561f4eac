"""The source trees that runs compare: a pin as released, and with its series."""

import os
import re
from argparse import ArgumentTypeError
from pathlib import Path

from kvpatch.errors import Unsupported
from kvpatch.maintainer.work import import_series
from kvpatch.pins import Pin, get_pin
from kvpatch.stock import lay_down
from rig.paths import SCRATCH

PIN_VARIABLE = "KVPATCH_PIN"


def source_tree(text: str) -> Path:
    """An argparse type."""
    if not Path(text, "vllm/__init__.py").is_file():
        raise ArgumentTypeError(f"{text} is not a vLLM source tree")
    return Path(text).resolve()


def stock(pin: Pin) -> Path:
    """Return the release with no patch."""
    return lay_down(pin, SCRATCH / "trees" / f"stock-{pin.version}")


def patched(pin: Pin) -> Path:
    """Return .work/v<pin>, up to date with the series."""
    return import_series(pin)


def pin_of(tree: Path) -> Pin:
    """Return the pin that a tree comes from: $KVPATCH_PIN, or its sdist's version."""
    if version := os.environ.get(PIN_VARIABLE):
        return get_pin(version)
    path = tree / "vllm" / "_version.py"
    text = path.read_text() if path.exists() else ""
    if found := re.search(r"version = '(\d+\.\d+\.\d+)", text):
        return get_pin(found[1])
    raise Unsupported(f"{path} gives no version: name the release with --pin")
