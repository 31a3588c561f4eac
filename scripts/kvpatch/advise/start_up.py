"""What a server's log says of its KV cache, at its last start."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvpatch.traffic.log_lines import UNQUOTED, message

_START = re.compile(f"{UNQUOTED}Initializing a V1 LLM engine")
_LAYOUT = re.compile(rf"{UNQUOTED}KV cache layout: ([\w ;]*\b(?:page|block)=[\w =;]+)")
_POOL = re.compile(rf"{UNQUOTED}KV cache size: ([\d,]{{1,15}}) tokens")
_LENGTH = re.compile(rf"{UNQUOTED}Maximum concurrency for ([\d,]{{1,10}}) tokens per")
# The other reasons follow from the layout, and may not hold for another row.
_KEEPS_PAGE = re.compile(
    r"Mamba keeps its block of (\d+) tokens.*?: (?!dense|a step|the Mamba backend)"
)
_HINTS = "KV cache ", "Maximum concurrency", "Mamba keeps", "V1 LLM engine"


@dataclass
class StartUp:
    layout: tuple[int, str] | None = None
    """With its line. Only a patched server logs one."""
    pool_tokens: int | None = None
    settings: dict[str, int] = field(default_factory=dict)
    """By their names in a layout, from the other lines."""


def read(lines: Iterable[tuple[int, str]]) -> StartUp:
    found = StartUp()
    for number, line in lines:
        # Most lines are requests', and long. What matters is near a line's start.
        start = line[:400]
        if "request_logger" in start or not any(hint in start for hint in _HINTS):
            continue
        text = message(line)
        if _START.match(text):
            found = StartUp()
        if match := _LAYOUT.match(text):
            found.layout = number, match[1]
        if match := _POOL.match(text):
            found.pool_tokens = int(match[1].replace(",", "") or 0)
        if match := _LENGTH.match(text):
            found.settings["max_model_len"] = int(match[1].replace(",", "") or 0)
        if match := _KEEPS_PAGE.match(text):
            found.settings["mamba_block_size"] = int(match[1])
    return found
