"""Faults of the CPU tiers, and of the events that routers read."""

from typing import Any
from unittest import mock

from kvpatch.check.probes.registry import Seen, fault, require
from kvpatch.check.probes.subject import DENSE, OTHER, Subject, full, mamba, sliding
from kvpatch.sim import Group, traits
from kvpatch.sim.capabilities import vllm
from kvpatch.sim.connectors import cpu_offload, simple_offload


@fault("offload-mamba-boundary", needs="OFFLOADING MAMBA", incidental="WINDOW PARTIAL")
def offload_state_ahead() -> Seen:
    """A hit from the CPU resumes from a Mamba state ahead of it: wrong output."""
    groups = full(4), mamba(16), sliding(4, 8)
    engine = Subject(
        *groups, retention=DENSE, max_batched_tokens=16, connect=cpu_offload(200)
    )
    engine.serve(range(50))
    engine.forget()
    require(engine.serve(range(50)) == 48, "nothing comes back from the CPU")
    engine.forget()

    offload = vllm("v1.kv_offload.base")
    tier = engine.scheduler.connector.connector_scheduler.manager
    last_hash = engine.request(range(48)).block_hashes[-1]
    evicted, lookup = offload.make_offload_key(last_hash, 2), tier.lookup

    def without_the_last_page(key: bytes, context: Any) -> Any:
        return offload.LookupResult.MISS if key == evicted else lookup(key, context)

    request = engine.add(range(50))
    with mock.patch.object(tier, "lookup", without_the_last_page):
        hit = engine.scheduler.connector.get_num_new_matched_tokens(request, 0)[0]
    return hit % 16 != 0, f"a hit of {hit} tokens, with a state at every 16th"


@fault("offload-chunk-holes", needs="OFFLOADING HYBRID", incidental="WINDOW")
def offload_chunk_hole() -> Seen:
    """A chunk of several blocks is offloaded without a block that a later hit reads:
    wrong output."""
    engine = Subject(full(4), sliding(4, 13), connect=cpu_offload(50, 2))
    engine.serve(range(17))
    engine.scheduler.connector.reset_cache()
    require(engine.serve(range(17)) == 16, "the resent prompt misses")
    # That hit left out the window's first block, so nothing could store it.
    engine.forget()
    hit = engine.serve([*range(8), OTHER])
    return hit > 0, f"a hit of {hit} tokens from a CPU that never got the first 4"


@fault(
    "offload-needed-chunks",
    needs="OFFLOADING DFLASH",
    incidental="MAMBA WINDOW PARTIAL",
)
def offload_misses_dflash() -> Seen:
    """Beside a DFlash drafter, a prompt that was offloaded never comes back."""
    if not traits.dflash:
        return False, "this vLLM has no DFlash manager"
    groups = full(32), mamba(32), Group("dflash", 4, 32)
    engine = Subject(*groups, spec_tokens=3, connect=cpu_offload(200))
    engine.serve(range(120))
    engine.forget()
    hit = engine.serve(range(120))
    return hit < 96, f"{hit} of 96 offloaded tokens come back"


@fault("sparse-block-events", needs="CACHING EVENTS HYBRID", incidental="WINDOW")
def event_tokens_unmatched() -> Seen:
    """A KV event lists the tokens of blocks that it has no hash for."""
    engine = Subject(full(16), sliding(16, 32), retention=0, kv_events=True)
    engine.prefill(range(100), [96])
    stored = [e for e in engine.manager.take_events() if hasattr(e, "token_ids")]
    require(bool(stored), "no block is announced")
    bad = sum(len(e.token_ids) != e.block_size * len(e.block_hashes) for e in stored)
    return bad > 0, f"{bad} of {len(stored)} events can't be read"


@fault("offload-reset-window", needs="OFFLOADING HYBRID", incidental="WINDOW")
def reset_stores_reused_blocks() -> Seen:
    """After a reset of the CPU tier, a running request stores blocks that have left
    its window and now hold other tokens: wrong KV."""
    tier = cpu_offload(100, offload_prompt_only=False)
    engine = Subject(
        full(4), sliding(4, 5), retention=DENSE, num_blocks=16, connect=tier
    )
    request = engine.add(range(17), max_tokens=30)
    engine.drain(until=lambda: request.num_output_tokens > 22)
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    stored = engine.stored_blocks(engine.scheduler.schedule())
    require(bool(stored), "nothing is stored again")
    twice = len(stored) - len(set(stored))
    return twice > 0, f"{twice} blocks are stored for two positions"


@fault("offload-foreign-loads", needs="OFFLOADING MULTI")
def load_overtakes_store() -> Seen:
    """Another connector loads into a block that is still being stored: wrong KV."""
    engine = Subject(full(4), num_blocks=4, connect=cpu_offload(100))
    engine.add(range(9))
    require(bool(engine.stored_blocks(engine.step())), "nothing is offloaded")
    # What MultiConnector does when it chooses another connector's offer.
    connector = engine.scheduler.connector
    told = connector.update_state_after_alloc
    connector.get_num_new_matched_tokens = lambda *_: (8, True)
    connector.update_state_after_alloc = lambda request, new, _: told(request, new, 0)
    engine.add([OTHER] * 9)
    flushed = engine.scheduler.schedule().kv_connector_metadata.jobs_to_flush
    return not flushed, f"the load {'waits' if flushed else 'starts at once'}"


@fault(
    "simple-offload-dcp-state", needs="SIMPLE_OFFLOAD MAMBA DCP", incidental="PARTIAL"
)
def dcp_load_skips_state() -> Seen:
    """With DCP, a hit from simple CPU offload loads no Mamba state: wrong output."""
    settings: dict[str, Any] = {"retention": DENSE, "max_batched_tokens": 16}
    engine = Subject(full(8), mamba(8), dcp=2, connect=simple_offload(50), **settings)
    engine.run(range(33), max_tokens=4)
    engine.forget()
    engine.add(range(17))
    loaded = len(engine.scheduler.schedule().kv_connector_metadata.load_gpu_blocks)
    require(loaded > 0, "nothing comes back from the CPU")
    return loaded == 1, f"{loaded} blocks are loaded for a page and a state"


@fault("window-hit-reach", needs="SIMPLE_OFFLOAD WINDOW DEEP_MTP")
def load_skips_retained_block() -> Seen:
    """Beside multi-module MTP, a hit from simple CPU offload caches a block below the
    window that it never loaded: wrong KV."""
    layers = full(16), sliding(16, 32)
    engine = Subject(*layers, retention=DENSE, lookahead=3, connect=simple_offload(50))
    engine.run(range(150), max_tokens=4)
    engine.forget()
    request = engine.add(range(150))
    loaded = engine.scheduler.schedule().kv_connector_metadata.load_gpu_blocks
    require(bool(loaded), "nothing comes back from the CPU")
    skipped = sum(block.block_id not in loaded for block in engine.blocks(request, 1))
    return skipped > 0, f"{skipped} of the window's blocks are not loaded"


@fault("offload-session-table", needs="CONNECTOR STREAMING", incidental="OFFLOADING")
def session_stores_first_blocks() -> Seen:
    """After a streaming-input session's second input, a CPU tier stores its first
    blocks under the hashes of later tokens: wrong KV."""
    engine = Subject(full(4), connect=cpu_offload(100))
    session = engine.add(range(8), resumable=True)
    first = engine.step()
    engine.add_input(session, range(8))
    stored = engine.stored_blocks(first, engine.step())
    require(len(stored) == 4, "a session's blocks are not stored")
    twice = len(stored) - len(set(stored))
    return twice > 0, f"{twice} blocks are stored for two positions"
