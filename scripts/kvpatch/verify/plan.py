"""Which prompts `verify` caches, from what the server says of itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvpatch.errors import UsageError

LENGTH = 4096
"""Hybrid models don't state their window, and few have one longer than this."""
STEPS = 8
"""The tokens compared. The later ones read what the first wrote after the hit."""
REPLY = 24
TAIL = 40
_SHORTEST = 4 * TAIL
_LARGEST_STATED = 1 << 15
"""A larger block or window is followed only if an option gives it."""
_BLOCK_FIELDS = ("block_size", "effective_attention_block_size", "mamba_block_size")


@dataclass(frozen=True)
class Scene:
    """A prompt that is cached, and then reused in several ways."""

    length: int
    engine: int = 0
    has_burst: bool = True


@dataclass(frozen=True)
class Plan:
    block: int
    unit: int
    short_lengths: list[int]
    long_lengths: list[int]
    engines: int | None
    """The data-parallel engines, if the server says."""
    window: int | None = None
    """The sliding window, if the server states one that a hit can pass."""

    @property
    def scenes(self) -> list[Scene]:
        """The engines run the same code, so the first plays all and the rest one."""
        others = range(1, self.engines or 1)
        return [
            *(Scene(length) for length in self.short_lengths),
            *(Scene(self.short_lengths[-1], engine) for engine in others),
            *(Scene(length, has_burst=False) for length in self.long_lengths),
        ]


def make_plan(
    configs: Sequence[Mapping[str, str]],
    max_length: float,
    length: int | None = None,
    block: int | None = None,
    unit: int | None = None,
) -> Plan:
    """`configs` are the engines' CacheConfigs. The last three are the user's."""
    fields = configs[0].items() if configs else ()
    stated = {name: int(text) for name, text in fields if text.isdecimal()}
    block = block or _stated_block(stated, max_length)
    unit = min(unit or stated.get("prefix_match_unit") or block, block)
    longest = max_length - TAIL - STEPS
    short = _short_lengths(block, unit, longest)

    window = stated.get("sliding_window")
    if window and window + block >= longest:
        window = None
    length = length or min(max(LENGTH, window or 0), _LARGEST_STATED)
    length = int(min(length, longest - block - 1))
    # A resend of these computes one token, which reads the window's oldest block.
    long = [
        _end_after(length // 2, block) + _inside(block, unit) + 1,
        _end_after(length, block) + 1,
    ]
    long = sorted(n for n in long if short[-1] < n <= longest)
    return Plan(block, unit, short, long, len(configs) or None, window)


def _stated_block(stated: Mapping[str, int], max_length: float) -> int:
    # A Mamba layer that caches nothing has one block for the whole context.
    largest = min(max_length - 1, _LARGEST_STATED)
    blocks = [stated[n] for n in _BLOCK_FIELDS if 0 < stated.get(n, 0) <= largest]
    if not blocks:
        raise UsageError(
            "the server's /metrics gives no usable block size: give --block-size, "
            "and --unit if the server has one"
        )
    return max(blocks)


def _short_lengths(block: int, unit: int, longest: float) -> list[int]:
    """Return lengths around a block's end, and around a unit's end in the next."""
    for blocks in (2, 1):
        end = _end_after(max(blocks * block, _SHORTEST) - 1, block)
        inside = end + _inside(block, unit)
        last = inside + min(unit, block // 2) // 2
        burst = last + 2 * block
        if burst <= longest:
            return sorted({end - 1, end, end + 1, inside, last})
    raise UsageError(
        f"blocks of {block} take requests of {burst + TAIL + STEPS} tokens: "
        "serve with a larger --max-model-len"
    )


def _end_after(length: int, block: int) -> int:
    return (length // block + 1) * block


def _inside(block: int, unit: int) -> int:
    """Return a unit's end near a block's middle, or else the middle."""
    return block // 2 // unit * unit or block // 2
