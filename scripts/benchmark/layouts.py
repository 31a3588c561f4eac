"""The built-in layouts, and the user's own."""

import os
from collections.abc import Iterable
from pathlib import Path

from kvpatch.advise import description
from kvpatch.advise.description import Description
from kvpatch.traffic.files import BadInput

NAMED = {
    "qwen": "full page=832; mamba page=832 count=3; unit=64",
    "dflash": "full page=1664 count=2; mamba page=1664 count=5; "
    "dflash page=1664 window=2048; unit=64 spec_tokens=3",
    "gemma": "full page=128; swa page=128 window=1024 count=5; unit=64",
    "gemma-256": "full page=256; swa page=256 window=1024 count=5; unit=64",
    "gemma-128": "full page=128; swa page=128 window=1024 count=5; unit=16",
    "gemma-64": "full page=64; swa page=64 window=1024 count=5; unit=16",
    "gemma-4": "full page=32; swa page=16 window=1024 count=5",
    "gpt-oss": "full page=16; swa page=16 window=128",
    "glm-5.3": "mla page=3584; mamba page=3584; swa page=64 window=2048; "
    "unit=64 spec_tokens=3",
    "swa-128": "full page=128; swa page=128 window=1024; unit=16",
    "hybrid-816": "full page=816; mamba page=816; swa page=816 window=2048; "
    "unit=16 spec_tokens=3",
    "dflash-1648": "full page=1648; mamba page=1648; dflash page=1648 window=2048; "
    "unit=16 spec_tokens=3",
    "hybrid-4544": "full page=4544; mamba page=4544; swa page=4544 window=2048; "
    "unit=64 spec_tokens=3",
    "dflash-4608": "full page=4608; mamba page=4608; dflash page=2304 window=2048; "
    "unit=128 spec_tokens=3",
}
FOR_PREFILL = "qwen", "dflash", "gemma"
FOR_LOAD = "qwen", "gemma-4"
DENSE_BY_DEFAULT = ("0.28.0",)
"""The pins whose retention is dense unless it is set."""


def describe_all(arguments: Iterable[str], dense: bool) -> dict[str, Description]:
    found: dict[str, Description] = {}
    for argument in arguments:
        name, described = describe(argument, dense)
        if found.setdefault(name, described) != described:
            found[argument] = described
    return found


def describe(argument: str, dense: bool) -> tuple[str, Description]:
    """Name and read a built-in layout, a description, or a file or log with one."""
    if argument in NAMED:
        return argument, description.load(NAMED[argument], dense)
    if description.is_inline(argument):
        return " ".join(argument.split()), description.load(argument, dense)
    if not os.path.exists(argument):
        raise BadInput(argument[:80], f"no such file, nor one of {', '.join(NAMED)}")
    return Path(argument).stem, description.load(argument, dense)
