"""What the feature patches add."""

from collections.abc import Sequence
from typing import Any

from kvpatch.check.probes.registry import Seen, feature, require
from kvpatch.check.probes.subject import DENSE, OTHER, Subject, full, mamba, sliding
from kvpatch.sim.capabilities import has_field, vllm
from kvpatch.sim.connectors import cpu_offload
from kvpatch.sim.simulator import REPLY_TOKEN


def _resend_hits_within_a_unit(*layers: Any) -> Seen:
    coarse = Subject(*layers)
    coarse.run(range(6001))
    require(coarse.lookup(range(6001)) > 0, "a resent prompt gives no hit")
    engine = Subject.with_unit(*layers)
    engine.run(range(6001))
    hit = engine.lookup(range(6001))
    return hit == 6000, f"6001 tokens resent with unit 16 hit {hit}"


@feature("swa-fine-hits", needs="CACHING MAMBA WINDOW")
def fine_hits_with_window() -> Seen:
    """A Mamba hybrid with a sliding-window group hits within --prefix-match-unit."""
    return _resend_hits_within_a_unit(full(816), mamba(816), sliding(816, 2048))


@feature("attention-only-match-unit", needs="CACHING WINDOW")
def fine_hits_without_mamba() -> Seen:
    """Full plus sliding-window attention hits within --prefix-match-unit."""
    return _resend_hits_within_a_unit(full(128), sliding(128, 512))


@feature("align-block-size-to-retention", needs="CACHING MAMBA")
def align_to_retention() -> Seen:
    """The option --align-block-size-to-retention exists.

    What it does depends on a model's Mamba state, so that is not probed.
    """
    config = vllm("config").CacheConfig
    require(has_field(config, "block_size"), "CacheConfig has no block_size")
    known = has_field(config, "align_block_size_to_retention")
    return known, f"CacheConfig {'has' if known else 'lacks'} the option"


def _follow_up_hits(
    engine: Subject, first: int, shared: Sequence[int], least: int, reply: int = 1
) -> Seen:
    """Serve `first` tokens, then look up a prompt that starts with `shared`."""
    engine.run(range(first), reply)
    require(engine.lookup(range(first)) > 0, "a resent prompt gives no hit")
    hit = engine.lookup([*shared, *[OTHER] * 6])
    return hit >= least, f"{len(shared)} shared tokens hit {hit}"


@feature("reuse-reply", needs="CACHING HYBRID")
def reply_reused() -> Seen:
    """Under sparse retention, a chat's next turn reuses the reply."""
    engine = Subject(full(128), sliding(128, 512), retention=0)
    turn = [*range(1000), *[REPLY_TOKEN] * 200]
    return _follow_up_hits(engine, 1000, turn, least=1152, reply=200)


@feature("keep-prompt-slack", needs="CACHING HYBRID")
def late_divergence_hits() -> Seen:
    """Under sparse retention, changing a prompt's last tokens keeps its prefix."""
    engine = Subject(full(32), sliding(16, 1024), retention=0)
    return _follow_up_hits(engine, 4100, range(4094), least=4064)


@feature("keep-spare-blocks", needs="CACHING HYBRID")
def second_request_hits() -> Seen:
    """Under sparse retention, a shared system prompt hits from the second request."""
    engine = Subject(full(128), sliding(128, 512), retention=0)
    end_of_turn = {"stop_token_ids": [2047]}
    engine.serve(range(4000), sampling=end_of_turn)
    engine.step()
    hit = engine.lookup([*range(2048), *[OTHER] * 6])
    return hit == 2048, f"2048 shared tokens hit {hit}"


@feature("branch-inside-page", needs="CACHING HYBRID")
def branch_inside_page() -> Seen:
    """A request that branches inside a cached page hits within a unit of the branch."""
    engine = Subject.with_unit(full(128), sliding(128, 512), retention=DENSE)
    return _follow_up_hits(engine, 2000, range(1000), least=992)


def _next_turn_hits_the_last_unit(connect: dict[str, Any] | None = None) -> Seen:
    engine = Subject(full(832), mamba(832), unit=64, retention=0, connect=connect)
    engine.run(range(1000), 200)
    require(engine.lookup(range(1000)) > 0, "a resent prompt gives no hit")
    hit = engine.lookup([*range(1000), *[REPLY_TOKEN] * 200, OTHER])
    return hit == 1152, f"a prompt of 1000 and its reply of 200 hit {hit}"


@feature("mamba-unit-blocks", needs="CACHING MAMBA")
def mamba_reply_reused() -> Seen:
    """Beside Mamba, a chat's next turn reuses the reply to its last unit."""
    return _next_turn_hits_the_last_unit()


@feature("offload-unit-blocks", needs="CACHING MAMBA OFFLOADING")
def mamba_reply_reused_behind_offload() -> Seen:
    """Beside Mamba and behind CPU offload, a reply is reused to its last unit."""
    return _next_turn_hits_the_last_unit(cpu_offload(100))
