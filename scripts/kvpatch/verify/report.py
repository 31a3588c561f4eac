"""What `verify` prints."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from statistics import median
from typing import Any

from kvpatch.report import columns
from kvpatch.verify.judge import Judgement
from kvpatch.verify.script import PASSAGE


def lines(found: Judgement, block: int) -> list[str]:
    scale = found.scale
    kinds = defaultdict(list)
    for comparison in found.comparisons:
        kinds[comparison.kind].append(comparison)
    head = ("", "sent", "hit", "inside a block", "cached", "distance", "first token")
    rows: list[Sequence[str]] = [head]
    for kind, its in kinds.items():
        known = [c for c in its if c.warm.hit is not None]
        hits = [c.warm.hit for c in known if c.warm.hit]
        share = sum(hits) / max(1, sum(c.prompt_tokens for c in known))
        inside = sum(hit % block > 0 for hit in hits)
        counts = [f"{len(hits)} of {len(known)}", str(inside), f"{share:.0%}"]
        warm = median(c.warm.seconds for c in its)
        cold = median(c.cold.seconds for c in its)
        worst = max(c.distance for c in its)
        gap = f"{worst:.2g}" + " !" * (worst > scale.limit)
        times = f"{warm * 1000:.0f} ms, cold {cold * 1000:.0f} ms"
        rows.append(
            [kind, str(len(its)), *(counts if known else ["?"] * 3), gap, times]
        )
    verdict = f"{found.verdict.value.capitalize()}: {found.reason}."
    scales = (
        f"Most cold runs differ by up to {scale.noise:.2g}, so the limit is "
        f"{scale.limit:.2g}. {PASSAGE} wrong tokens make {scale.signal:.2g}."
    )
    return [verdict, "", *columns(rows), "", scales]


def fields(found: Judgement) -> dict[str, Any]:
    return {
        "verdict": found.verdict.value,
        "reason": found.reason,
        **asdict(found.scale),
        "covered": asdict(found.covered),
        "requests": [
            {
                "kind": c.kind,
                "first_prompt_tokens": c.scene.length,
                "engine": c.scene.engine,
                "prompt_tokens": c.prompt_tokens,
                "cached_tokens": c.warm.hit,
                "distance": c.distance,
                "seconds": c.warm.seconds,
                "cold_seconds": c.cold.seconds,
            }
            for c in found.comparisons
        ],
    }
