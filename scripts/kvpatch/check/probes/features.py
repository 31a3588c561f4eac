"""What the feature patches add."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from kvpatch.check.probes.needs import CACHING, HYBRID, MAMBA, WINDOW
from kvpatch.check.probes.registry import Kind, Seen, probe, require
from kvpatch.check.probes.subject import (
    DENSE,
    OTHER,
    Refused,
    Subject,
    full,
    mamba,
    sliding,
)
from kvpatch.sim.simulator import REPLY_TOKEN


def _resend_hits_within_a_unit(*layers: Any) -> Seen:
    coarse = Subject(*layers)
    coarse.run(range(6001))
    require(coarse.lookup(range(6001)) > 0, "a resent prompt gives no hit")
    try:
        engine = Subject(*layers, unit=16)
    except Refused:
        return False, "--prefix-match-unit 16 is refused"
    engine.run(range(6001))
    hit = engine.lookup(range(6001))
    return hit == 6000, f"6001 tokens resent with unit 16 hit {hit}"


@probe(Kind.FEATURE, "swa-fine-hits", needs=(CACHING, MAMBA, WINDOW))
def fine_hits_with_window() -> Seen:
    """A Mamba hybrid with a sliding-window group hits within --prefix-match-unit."""
    return _resend_hits_within_a_unit(full(816), mamba(816), sliding(816, 2048))


@probe(Kind.FEATURE, "attention-only-match-unit", needs=(CACHING, WINDOW))
def fine_hits_without_mamba() -> Seen:
    """Full plus sliding-window attention hits within --prefix-match-unit."""
    return _resend_hits_within_a_unit(full(128), sliding(128, 512))


@probe(Kind.FEATURE, "align-block-size-to-retention", needs=(CACHING, MAMBA))
def align_to_retention() -> Seen:
    """The option --align-block-size-to-retention exists.

    What it does depends on a model's Mamba state, so that is not probed.
    """
    from vllm.config import CacheConfig

    fields = {field.name for field in dataclasses.fields(CacheConfig)}
    require("block_size" in fields, "CacheConfig has no block_size")
    known = "align_block_size_to_retention" in fields
    return known, f"CacheConfig {'has' if known else 'lacks'} the option"


def _follow_up_hits(
    engine: Subject, first: int, shared: Sequence[int], least: int, reply: int = 1
) -> Seen:
    """Serve `first` tokens, then look up a prompt that starts with `shared`."""
    engine.run(range(first), reply)
    require(engine.lookup(range(first)) > 0, "a resent prompt gives no hit")
    hit = engine.lookup([*shared, *[OTHER] * 6])
    return hit >= least, f"{len(shared)} shared tokens hit {hit}"


@probe(Kind.FEATURE, "reuse-reply", needs=(CACHING, HYBRID))
def reply_reused() -> Seen:
    """Under sparse retention, a chat's next turn reuses the reply."""
    engine = Subject(full(128), sliding(128, 512), retention=0)
    turn = [*range(1000), *[REPLY_TOKEN] * 200]
    return _follow_up_hits(engine, 1000, turn, least=1152, reply=200)


@probe(Kind.FEATURE, "keep-prompt-slack", needs=(CACHING, HYBRID))
def late_divergence_hits() -> Seen:
    """Under sparse retention, changing a prompt's last tokens keeps its prefix."""
    engine = Subject(full(32), sliding(16, 1024), retention=0)
    return _follow_up_hits(engine, 4100, range(4094), least=4064)


@probe(Kind.FEATURE, "keep-spare-blocks", needs=(CACHING, HYBRID))
def second_request_hits() -> Seen:
    """Under sparse retention, a shared system prompt hits from the second request."""
    engine = Subject(full(128), sliding(128, 512), retention=0)
    end_of_turn = {"stop_token_ids": [2047]}
    engine.serve(range(4000), sampling=end_of_turn)
    engine.step()
    hit = engine.lookup([*range(2048), *[OTHER] * 6])
    return hit == 2048, f"2048 shared tokens hit {hit}"


@probe(Kind.FEATURE, "branch-inside-page", needs=(CACHING, HYBRID))
def branch_inside_page() -> Seen:
    """A request that branches inside a cached page hits within a unit of the branch."""
    layers = full(128), sliding(128, 512)
    Subject(*layers, retention=DENSE)  # So that a refusal below is of the unit.
    try:
        engine = Subject(*layers, unit=16, retention=DENSE)
    except Refused:
        return False, "--prefix-match-unit 16 is refused"
    return _follow_up_hits(engine, 2000, range(1000), least=992)
