"""Play the script, and decide: right, wrong or can't tell."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from statistics import median

from kvpatch.verify.script import PASSAGE, Comparison, Script

MARGIN = 3
"""A warm reply is suspect at this many times the largest noise."""
FLOOR = 1e-3
"""Nor is it suspect below this, however quiet the server."""
REPLAYS = 3


class Verdict(str, Enum):
    RIGHT = "right"
    WRONG = "wrong"
    CANT_TELL = "can't tell"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    noise: float
    limit: float
    signal: float
    comparisons: list[Comparison]


def judge(script: Script, lengths: Sequence[int]) -> Judgement:
    calibration = script.calibrate(lengths)
    noise, signal = max(calibration.noise), median(calibration.signal)
    limit = max(MARGIN * noise, calibration.resolution, FLOOR)
    seen = [comparison for length in lengths for comparison in script.scene(length)]

    # A fault follows from the lengths, and a rare rounding (as in the choice of an
    # expert) from the tokens. So a suspect must come back with other tokens.
    worst = max(seen, key=lambda comparison: comparison.distance)
    again = False
    for _ in range(REPLAYS if worst.distance > limit else 0):
        replay = list(script.scene(worst.length))
        seen += replay
        if again := any(c.kind == worst.kind and c.distance > limit for c in replay):
            break

    suspect = (
        f"a warm {worst.kind} of a prompt of {worst.length:,} tokens is "
        f"{worst.distance:.2g} from cold, where the limit is {limit:.2g}"
    )
    hits = [c.warm.hit for c in seen if c.warm.hit is not None]
    verdict = Verdict.CANT_TELL
    if any(comparison.cold.hit for comparison in seen):
        reason = "cold requests hit the cache: let `cache_salt` reach vLLM"
    elif again:
        verdict, reason = Verdict.WRONG, f"{suspect}, and so again with other tokens"
    elif worst.distance > limit:
        reason = f"{suspect}, but not in {REPLAYS} replays: run again with a new --seed"
    elif signal <= limit:
        reason = (
            f"the noise between cold runs would hide {PASSAGE} wrong tokens: "
            "try with less load"
        )
    elif not any(hits) and any(c.warm.hit is None for c in seen if c.kind != "burst"):
        reason = "no hit was reported: serve with --enable-prompt-tokens-details"
    elif not any(hits):
        reason = "no request hit the cache: try one replica, with prefix caching on"
    else:
        verdict = Verdict.RIGHT
        reason = (
            f"all {len(seen)} warm replies agree with cold ones, "
            f"and {sum(map(bool, hits))} are known to have hit"
        )
    return Judgement(verdict, reason, noise, limit, signal, seen)
