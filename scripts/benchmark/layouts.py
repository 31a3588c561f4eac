"""The built-in layouts, and the small language in which users give their own."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmark.inputs import BadInput, numbered_lines
from kvpatch.sim import Group, Layout

BUILT_IN = {
    "swa-128": "full page=128; swa page=128 window=1024; unit=16",
    "hybrid-816": "full page=816; mamba page=816; swa page=816 window=2048; "
    "unit=16 spec_tokens=3",
    "dflash-1648": "full page=1648; mamba page=1648; dflash page=1648 window=2048; "
    "unit=16 spec_tokens=3",
    "hybrid-4544": "full page=4544; mamba page=4544; swa page=4544 window=2048; "
    "unit=64 spec_tokens=3",
    "dflash-4608": "full page=4608; mamba page=4608; dflash page=2304 window=2048; "
    "unit=128 spec_tokens=3",
    "glm-5.3": "mla page=3584; mamba page=3584; swa page=64 window=2048; "
    "unit=64 spec_tokens=3",
    "gemma-4": "full page=32; swa page=16 window=1024 count=5",
    "gpt-oss": "full page=16; swa page=16 window=128",
}
FOR_TRACES = ("dflash-1648", "hybrid-4544", "dflash-4608")
DENSE_BY_DEFAULT = ("0.28.0",)
"""The pins whose retention is dense unless it is set."""

_KINDS = ("full", "mla", "swa", "dflash", "mamba")
_SLIDING = ("swa", "dflash")
# Name -> the least value, or None for a switch.
_GROUP_FIELDS: dict[str, int | None] = {
    "page": 1,
    "window": 1,
    "count": 1,
    "draft": None,
}
_SETTINGS: dict[str, int | None] = {
    "unit": 1,
    "retention": 0,
    "max_batched_tokens": 1,
    "spec_tokens": 0,
    "lookahead": 0,
    "dcp": 1,
    "async_scheduling": None,
    "mamba_checkpoints": None,
    "shared_prefix_checkpoint": None,
    "kv_events": None,
}
_SWITCH = {
    "true": True,
    "yes": True,
    "1": True,
    "false": False,
    "no": False,
    "0": False,
}


def load_all(arguments: Iterable[str], dense: bool = False) -> dict[str, Layout]:
    layouts: dict[str, Layout] = {}
    for argument in arguments:
        name, layout = load(argument, dense)
        if layouts.setdefault(name, layout) != layout:
            layouts[argument] = layout
    return layouts


def load(argument: str, dense: bool = False) -> tuple[str, Layout]:
    """Return the name and layout for a built-in name, a file or a description."""
    if argument in BUILT_IN:
        return argument, parse(argument, [(1, BUILT_IN[argument])], dense)
    if re.search(r"page\s*=", argument, re.IGNORECASE):
        lines = enumerate(argument.splitlines(), 1)
        return " ".join(argument.split()), parse("--layout", lines, dense)
    path = Path(argument)
    if not path.exists():
        raise BadInput(argument, f"no such file, nor one of {', '.join(BUILT_IN)}")
    return path.stem, parse(argument, numbered_lines(path), dense)


def parse(source: str, lines: Iterable[tuple[int, str]], dense: bool = False) -> Layout:
    """`dense` is the retention of a layout that sets none."""
    groups: list[Group] = []
    settings: dict[str, Any] = {}
    for number, line in lines:
        for statement in line.partition("#")[0].lower().split(";"):
            words = re.sub(r"\s*=\s*", "=", statement).split()
            try:
                if words and "=" not in words[0]:
                    groups += _groups(words[0], words[1:])
                else:
                    _assign(settings, words, _SETTINGS)
            except ValueError as problem:
                raise BadInput(f"{source}:{number}", problem) from None
    if not groups:
        raise BadInput(source, "no group: add a line such as `full page=16`")
    settings.setdefault("retention", None if dense else 0)
    return Layout(tuple(groups), **settings)


def _groups(kind: Any, words: list[str]) -> list[Group]:
    if kind not in _KINDS:
        raise ValueError(
            f"`{kind}` is neither a kind of group ({', '.join(_KINDS)}) nor name=value"
        )
    fields: dict[str, Any] = {}
    _assign(fields, words, _GROUP_FIELDS)
    if "page" not in fields:
        raise ValueError(f"a {kind} group needs page=TOKENS")
    if ("window" in fields) != (kind in _SLIDING):
        verb = "needs" if kind in _SLIDING else "takes no"
        raise ValueError(f"a {kind} group {verb} window=TOKENS")
    count = fields.pop("count", 1)
    return [Group(kind, **fields)] * count


def _assign(
    values: dict[str, Any], words: list[str], known: dict[str, int | None]
) -> None:
    for word in words:
        name, _, text = word.partition("=")
        if name not in known:
            raise ValueError(f"`{word}` sets none of {', '.join(known)}")
        if name in values:
            raise ValueError(f"{name} is set twice")
        least = known[name]
        if least is None:
            if text not in _SWITCH:
                raise ValueError(f"`{word}`: write {name}=true or {name}=false")
            values[name] = _SWITCH[text]
        elif word == "retention=dense":
            values[name] = None
        elif text.isdecimal() and int(text) >= least:
            values[name] = int(text)
        else:
            raise ValueError(f"`{word}`: give {least} or more, in digits alone")
