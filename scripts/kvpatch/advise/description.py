"""The small language that describes a layout, in which the patched engine logs its own.

full block=832; mamba block=832 count=3; blocks=12345 unit=16
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from kvpatch.advise import start_up
from kvpatch.sim.layout import Group, Kind, Layout
from kvpatch.traffic.files import BadInput, numbered_lines

MAX_GROUPS = 256
MAX_BLOCKS = 1 << 22
_MAX_TOKENS = 1 << 24
_MAX_LINES = 10_000

KINDS = get_args(Kind)
_WINDOWED = ("swa", "dflash", "chunked")
_SWITCH = {"true": True, "yes": True, "1": True}
_SWITCH |= {"false": False, "no": False, "0": False}
# Name -> the numbers, or the words, that it takes.
_Values = dict[str, range | dict[str, Any]]
_GROUP_FIELDS: _Values = {
    "page": range(1, _MAX_TOKENS + 1),
    "window": range(1, _MAX_TOKENS + 1),
    "count": range(1, MAX_GROUPS + 1),
    "draft": _SWITCH,
}
_SETTINGS: _Values = {
    "unit": range(1, _MAX_TOKENS + 1),
    "retention": range(_MAX_TOKENS + 1),
    "max_batched_tokens": range(1, _MAX_TOKENS + 1),
    "max_model_len": range(1, _MAX_TOKENS + 1),
    "spec_tokens": range(1025),
    "lookahead": range(1025),
    "dcp": range(1, 1025),
    "checkpoint_alignment": range(1, _MAX_TOKENS + 1),
    "prefill_chunk_alignment": range(1, _MAX_TOKENS + 1),
    "mamba_block_size": range(1, _MAX_TOKENS + 1),
    "blocks": range(1, 1 << 40),
    "block_bytes": range(1, 1 << 40),
    "resume_policy": {"adaptive": "adaptive", "fixed": "fixed"},
    "async_scheduling": _SWITCH,
    "mamba_checkpoints": _SWITCH,
    "shared_prefix_checkpoint": _SWITCH,
    "kv_events": _SWITCH,
}
_HAS_GROUP = re.compile(r"\b(page|block)\s*=", re.IGNORECASE)


@dataclass(frozen=True)
class Description:
    layout: Layout
    given: dict[str, Any]
    """The settings that were spelt out. `blocks` and `block_bytes` are only here."""


def is_inline(argument: str) -> bool:
    return bool(_HAS_GROUP.search(argument)) and not os.path.exists(argument)


def load(argument: str, dense: bool = False) -> Description:
    """Read a description, a file that holds one, or an engine's log."""
    lines: Iterator[tuple[int, str]]
    if is_inline(argument):
        source, lines = "--layout", enumerate(argument.splitlines(), 1)
    else:
        source, lines = argument, numbered_lines(Path(argument))
    first = list(itertools.islice(lines, _MAX_LINES))
    logged = start_up.read(itertools.chain(first, lines))
    is_log = any(re.search(r"\bINFO \d", line) for _, line in first)
    if is_log or logged.layout or logged.settings:
        return of_start_up(source, logged, dense)
    return parse(source, first, dense)


def of_start_up(
    source: str, logged: start_up.StartUp, dense: bool = False
) -> Description:
    if not logged.layout:
        problem = "this log has no `KV cache layout:` line, which only a patched engine"
        raise BadInput(source, f"{problem} writes")
    number, text = logged.layout
    more = [f"{k}={v}" for k, v in logged.settings.items() if f"{k}=" not in text]
    return parse(source, [(number, ";".join([text, *more]))], dense)


def parse(source: str, lines: Iterable[tuple[int, str]], dense: bool) -> Description:
    """`dense` is the retention of a layout that sets none."""
    groups: list[Group] = []
    given: dict[str, Any] = {}
    for number, line in lines:
        for statement in line.partition("#")[0].split(";"):
            words = re.sub(r"\s*=\s*", "=", statement).split()
            try:
                if words and "=" not in words[0]:
                    groups += _groups(words[0], words[1:])
                else:
                    _assign(given, words, _SETTINGS)
                if len(groups) > MAX_GROUPS:
                    raise ValueError(f"the limit is {MAX_GROUPS} groups")
            except ValueError as problem:
                raise BadInput(f"{source}:{number}", problem) from None
    if not groups:
        raise BadInput(source, "no group: add a line such as `full block=16`")
    settings: dict[str, Any] = {"retention": None if dense else 0, **given}
    for name in ("blocks", "block_bytes"):
        settings.pop(name, None)
    return Description(_with_mambas_page(Layout(tuple(groups), **settings)), given)


def _with_mambas_page(layout: Layout) -> Layout:
    """A Mamba block of one unit was lowered from full attention's, at start-up."""
    pages = [group.page for group in layout.groups if group.kind in ("full", "mla")]
    groups = [
        replace(group, page=max(group.page, min(pages, default=0)))
        if (group.kind, group.page) == ("mamba", layout.unit)
        else group
        for group in layout.groups
    ]
    return replace(layout, groups=tuple(groups))


def _groups(word: str, words: list[str]) -> list[Group]:
    kind: Any = word.lower()
    if kind.endswith("manager"):
        raise ValueError(
            f"a {word} group can't be rebuilt from a description, which knows "
            f"{', '.join(KINDS)}: give `kvpatch advise` the model, without --layout"
        )
    if kind not in KINDS:
        raise ValueError(
            f"`{word[:40]}` is neither a kind of group ({', '.join(KINDS)}) "
            "nor name=value"
        )
    fields: dict[str, Any] = {}
    _assign(fields, [re.sub("(?i)^block=", "page=", w) for w in words], _GROUP_FIELDS)
    if "page" not in fields:
        raise ValueError(f"a {kind} group needs page=TOKENS or block=TOKENS")
    if ("window" in fields) != (kind in _WINDOWED):
        verb = "needs" if kind in _WINDOWED else "takes no"
        raise ValueError(f"a {kind} group {verb} window=TOKENS")
    count = fields.pop("count", 1)
    return [Group(kind, **fields)] * count


def _assign(values: dict[str, Any], words: list[str], known: _Values) -> None:
    for word in map(str.lower, words):
        name, _, text = word.partition("=")
        if name not in known:
            raise ValueError(f"`{word[:40]}` sets none of {', '.join(known)}")
        if name in values:
            raise ValueError(f"{name} is set twice")
        takes = known[name]
        if isinstance(takes, dict):
            if text not in takes:
                one, other = ("true", "false") if takes is _SWITCH else takes
                raise ValueError(f"`{word}`: write {name}={one} or {name}={other}")
            values[name] = takes[text]
        elif word in ("retention=dense", "unit=none"):
            values[name] = None
        elif text.isdecimal() and (len(text) > 20 or int(text) > takes[-1]):
            raise ValueError(f"the limit for {name} is {takes[-1]:,}")
        elif text.isdecimal() and int(text) in takes:
            values[name] = int(text)
        else:
            raise ValueError(f"`{word}`: give {takes[0]} or more, in digits alone")


def groups_text(groups: Iterable[Group]) -> str:
    """Write groups in the language, with equal neighbours counted."""
    statements = []
    for group, equal in itertools.groupby(groups):
        count = len(list(equal))
        words = [group.kind, f"block={group.page}"]
        if group.window:
            words.append(f"window={group.window}")
        if count > 1:
            words.append(f"count={count}")
        if group.draft:
            words.append("draft=true")
        statements.append(" ".join(words))
    return "; ".join(statements)
