"""What the feature patches add."""

import dataclasses
from typing import Any

from kvpatch.probes.engine import Engine, Refused
from kvpatch.probes.layers import full, mamba, sliding
from kvpatch.probes.registry import Kind, Seen, probe, require


def _resend_hits_within_a_unit(*layers: Any) -> Seen:
    coarse = Engine(*layers)
    coarse.run(range(6001))
    require(coarse.hit(range(6001)) > 0, "a resent prompt gives no hit")
    try:
        engine = Engine(*layers, unit=16)
    except Refused:
        return False, "--prefix-match-unit 16 is refused"
    engine.run(range(6001))
    hit = engine.hit(range(6001))
    return hit == 6000, f"6001 tokens resent with unit 16 hit {hit}"


@probe(Kind.FEATURE, "swa-fine-hits")
def fine_hits_with_window() -> Seen:
    """A Mamba hybrid with a sliding-window group hits within --prefix-match-unit."""
    return _resend_hits_within_a_unit(full(816), mamba(816), sliding(816, 2048))


@probe(Kind.FEATURE, "attention-only-match-unit")
def fine_hits_without_mamba() -> Seen:
    """Full plus sliding-window attention hits within --prefix-match-unit."""
    return _resend_hits_within_a_unit(full(128), sliding(128, 512))


@probe(Kind.FEATURE, "align-block-size-to-retention")
def align_to_retention() -> Seen:
    """The option --align-block-size-to-retention exists.

    What it does depends on a model's Mamba state, so that is not probed.
    """
    from vllm.config import CacheConfig

    fields = {field.name for field in dataclasses.fields(CacheConfig)}
    require("block_size" in fields, "CacheConfig has no block_size")
    known = "align_block_size_to_retention" in fields
    return known, f"CacheConfig {'has' if known else 'lacks'} the option"
