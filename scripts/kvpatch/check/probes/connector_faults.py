"""Faults in the paths that a KV connector takes."""

import inspect
from typing import Any
from unittest import mock

from kvpatch.check.probes.registry import Seen, crash, fault, require
from kvpatch.check.probes.subject import DENSE, OTHER, Subject, full, mamba, sliding
from kvpatch.series import Severity
from kvpatch.sim import Group, traits
from kvpatch.sim.capabilities import has_field, has_module, vllm
from kvpatch.sim.connectors import cpu_offload, mooncake, nixl, simple_offload


@fault("truncate-full-groups", needs="CONNECTOR DCP", incidental="MAMBA PARTIAL")
def per_group_dcp() -> Seen:
    """The per-group lookup that connectors use ignores DCP."""
    engine = Subject(full(16), mamba(32), dcp=2)
    engine.prefill(range(100), [96])
    require(engine.lookup(range(100)) == 96, "the main lookup misses")
    with crash(AssertionError):
        hit = engine.manager.get_computed_blocks_for_connector(
            engine.request(range(100))
        )
        return hit[1] != 96 or hit[3], f"96 cached tokens hit {hit[1]} for a connector"


@fault(
    "connector-lagging-full",
    needs="CACHING CONNECTOR TWO_FULL",
    incidental="MAMBA PARTIAL",
)
def connector_lagging_full() -> Seen:
    """The connector lookup trusts the first full-attention group alone."""
    engine = Subject(full(16), full(32), mamba(32))
    tables = engine.prefill(range(97), [96])
    require(engine.lookup(range(200)) == 96, "a cached prefix gives no hit")
    engine.evict(tables[1][1:])
    request = engine.request(range(200))
    hit = engine.manager.get_computed_blocks_for_connector(request)[1]
    return hit > 32, f"a local hit of {hit} tokens, of which one group holds 32"


@fault(
    "connector-partial-hits",
    "connector-lagging-window",
    needs="CACHING CONNECTOR WINDOW PARTIAL",
    incidental="MAMBA",
    severity=Severity.CRASH,
)
def connector_lagging_window() -> Seen | None:
    """The scheduler asserts when a connector extends a partial hit whose sliding
    window was evicted."""
    engine = Subject(full(16), mamba(32), sliding(16, 24), unit=16)
    tables = engine.prefill(range(49), [48])
    engine.evict(tables[2][1:])
    request = engine.request(range(100))
    blocks, hit, *_ = engine.manager.get_computed_blocks_for_connector(request)
    if hit % 32 == 0:
        return False, f"the local hit of {hit} tokens has no tail to cut"
    with crash(AssertionError):
        engine.manager.truncate_computed_blocks(blocks, hit - hit % 32)
    return None


@fault("mamba-sync-load-blocks", needs="CONNECTOR MAMBA")
def sync_load_overdraws_pool() -> None:
    """A synchronous load into a nearly full pool stops the engine."""

    def admitted(blocks: int) -> bool:
        engine = Subject(full(16), mamba(16), num_blocks=blocks)
        request = engine.request(range(48))
        allocate = engine.manager.allocate_slots
        return allocate(request, 16, num_external_computed_tokens=32) is not None

    require(admitted(20), "a large pool does not admit the load")
    with crash(ValueError):
        for blocks in range(3, 7):
            admitted(blocks)


@fault("dflash-unloaded-pages", needs="CACHING CONNECTOR DFLASH", incidental="WINDOW")
def dflash_unloaded_pages() -> Seen:
    """DFlash pages that a load never wrote are cached: wrong draft KV."""
    if not traits.dflash:
        return False, "this vLLM has no DFlash manager"
    engine = Subject(full(4), Group("dflash", 4, 8), retention=DENSE, spec_tokens=3)
    request, manager = engine.request(range(40)), engine.manager
    manager.allocate_slots(
        request, 0, num_external_computed_tokens=36, delay_cache_blocks=True
    )
    manager.cache_blocks(request, 36)
    blocks = manager.get_blocks(request.request_id).blocks[1]
    cached = [4 * index for index, block in enumerate(blocks) if block.block_hash]
    require(bool(cached), "no loaded page is cached")
    # A connector loads only from the first page that this request's drafts read.
    window = manager.coordinator.single_type_managers[1]
    loaded = window.get_num_skipped_tokens(40) // 4 * 4
    return cached[0] < loaded, f"loaded from token {loaded}, cached from {cached[0]}"


@fault("mooncake-hit-gate", needs="MOONCAKE_STORE MAMBA WINDOW PARTIAL")
def mooncake_fine_window() -> Seen:
    """With Mamba, a sliding window and a finer unit, Mooncake's lookup asserts or
    disagrees with core's."""
    engine = Subject.with_unit(full(64), sliding(32, 32), mamba(64), retention=DENSE)
    engine.prefill(range(113), [64, 48])
    core = engine.lookup(range(113))
    require(core > 0, "a resent prompt gives no hit")
    module = mooncake("coordinator")
    mirror = module.MooncakeStoreCoordinator
    if hasattr(mirror, "from_kv_cache_config"):
        store = mirror.from_kv_cache_config(engine.cache, engine.config, 64, 16)
    else:
        shared = {}
        if has_field(engine.cache, "partial_hash_hits"):
            shared["partial_hash_hits"] = engine.cache.partial_hash_hits
        store = mirror(engine.cache.kv_cache_groups, 64, 16, **shared)
    hashes = engine.request(range(113)).block_hashes
    everything = module.ExternalCachedBlockPool(16)
    with crash(AssertionError):
        hit = store.find_longest_cache_hit(hashes, 112, everything)[1]
        return hit != core, f"core hits {core} tokens and Mooncake {hit}"


@fault("offload-stale-blocks", needs="SIMPLE_OFFLOAD HYBRID", incidental="WINDOW")
def offload_stores_reallocated() -> Seen:
    """Simple CPU offload stores a block that has left a sliding window and now
    belongs to another request."""
    layers = full(16), sliding(16, 32)
    engine = Subject(
        *layers, num_blocks=23, retention=DENSE, connect=simple_offload(23)
    )
    engine.add(range(128), max_tokens=8)
    engine.step()
    # The next step frees the blocks below the window, and this request needs them.
    late = engine.add([OTHER] * 64)
    step = engine.scheduler.schedule()
    require(late.request_id in step.num_scheduled_tokens, "the pool is too small")
    stored = set(step.kv_connector_metadata.store_gpu_blocks)
    require(bool(stored), "nothing is offloaded")
    taken = stored & {b.block_id for g in (0, 1) for b in engine.blocks(late, g)}
    return bool(taken), f"{len(taken)} of {len(stored)} stored blocks are another's"


def _reserves_too_little(engine: Subject, loaded: int, rest: int, drafts: int) -> Seen:
    """Park a load, and compare its reservation with what its next step takes."""
    request, manager = engine.request(range(loaded + rest)), engine.manager
    manager.allocate_slots(
        request, 0, num_external_computed_tokens=loaded, delay_cache_blocks=True
    )
    request.num_computed_tokens = loaded
    reserved = engine.scheduler._request_remaining_blocks(request)
    new = manager.allocate_slots(request, rest, num_lookahead_tokens=drafts)
    taken = sum(map(len, new.blocks))
    require(taken > 0, "resuming takes no block")
    return reserved < taken, f"{reserved} blocks are reserved; resuming takes {taken}"


@fault("async-load-reservation", needs="CONNECTOR HYBRID", incidental="WINDOW")
def load_reserves_no_window() -> Seen:
    """A long asynchronous load reserves no sliding-window blocks to resume with, so
    two of them can stall the engine."""
    engine = Subject(full(16), sliding(16, 32), max_batched_tokens=64)
    return _reserves_too_little(engine, loaded=800, rest=64, drafts=0)


@fault("async-load-reservation", needs="CONNECTOR DRAFTER")
def load_reserves_no_drafts() -> Seen:
    """An asynchronous load reserves no slots for the drafter, so two of them can
    stall the engine."""
    engine = Subject(full(16))
    engine.override(num_spec_tokens=1, num_lookahead_tokens=1)
    return _reserves_too_little(engine, loaded=31, rest=1, drafts=1)


def _step_before(runner: Any, call: str) -> str:
    """Return the source of a runner's step, up to its call of this method."""
    before, found, _ = inspect.getsource(runner.execute_model).partition(f".{call}(")
    require(bool(found), f"a step does not call {call}")
    return before


@fault("flush-before-copy", needs="CONNECTOR STANDALONE_CPU")
def cpu_copy_precedes_flush() -> Seen:
    """The standalone CPU runner copies over a block before a connector has finished
    storing it: wrong KV."""
    module = "v1.worker.cpu.standalone_model_runner"
    if not has_module("v1.worker.cpu") or not has_module(module):
        return False, "there is no such runner"
    runner = vllm(module).StandaloneCPUModelRunner
    before = _step_before(runner, "update_requests")
    flushed = "handle_preemptions(" in before + inspect.getsource(
        runner.update_requests
    )
    return not flushed, f"stores are {'' if flushed else 'not '}flushed before the copy"


@fault("flush-before-copy", needs="CONNECTOR")
def copy_precedes_flush() -> Seen:
    """The V2 runner copies over a block before a connector has finished storing it:
    wrong KV."""
    module = vllm("v1.worker.gpu.model_runner")
    if "handle_preemptions(" in _step_before(module.GPUModelRunner, "update_requests"):
        return False, "a step flushes before it copies"
    runner = mock.MagicMock()
    with mock.patch.multiple(
        module, copy_kv_cache_blocks_inplace=runner.copy, np=runner
    ):
        module.GPUModelRunner.update_requests(runner, mock.MagicMock())
    calls = [call[0] for call in runner.method_calls]
    require("copy" in calls, "update_requests copies no block")
    flushed = "kv_connector.handle_preemptions" in calls[: calls.index("copy")]
    return not flushed, f"stores are {'' if flushed else 'not '}flushed before the copy"


@fault("mooncake-stale-blocks", needs="MOONCAKE_STORE HYBRID", incidental="WINDOW")
def mooncake_saves_reused_block() -> Seen:
    """Mooncake saves from a block that has left a sliding window and now holds other
    tokens: wrong KV."""
    connect = {"connector": mooncake("connector").MooncakeStoreConnector}
    # The client would open a socket to the worker.
    with mock.patch.object(mooncake("scheduler"), "LookupKeyClient"):
        engine = Subject(
            full(16),
            sliding(16, 32),
            connect=connect,
            retention=0,
            max_batched_tokens=64,
        )
    engine.scheduler.connector.get_num_new_matched_tokens = lambda *_: (0, False)
    engine.add(range(400))
    saves = []
    for _ in range(6):
        meta = engine.step().kv_connector_metadata
        for save in filter(lambda request: request.can_save, meta.requests):
            saves.append(
                [block for table in save.block_ids for block in table if block]
            )
            # Each save ends before the next step, and lets its blocks go.
            done = mooncake("data").MooncakeStoreWorkerMetadata({save.store_job_id: 1})
            output = vllm("v1.outputs").KVConnectorOutput(kv_connector_worker_meta=done)
            engine.scheduler.connector.update_connector_output(output)
    require(len(saves) > 2, "a chunked prefill is not saved")
    twice = max(len(blocks) - len(set(blocks)) for blocks in saves)
    return twice > 0, f"a save lists {twice} blocks at two positions"


@fault("offload-sync-mamba-state", needs="OFFLOADING MAMBA")
def sync_load_misses_state() -> Seen:
    """With sync_load_budget_bytes, a step reads a copy of a Mamba state that was
    made before its load: wrong output."""
    tier = cpu_offload(100, sync_load_budget_bytes=1 << 50)
    engine = Subject(full(16), mamba(16), connect=tier)
    engine.run(range(40))
    engine.forget()
    request = engine.add(range(70))
    loads = list(engine.scheduler.schedule().kv_connector_metadata.load_jobs.values())
    require(len(loads) == 1, "a stored prompt is not loaded")
    if not getattr(loads[0], "sync", False):
        return False, "the load is asynchronous"
    runner = vllm("v1.worker.gpu.model_runner").GPUModelRunner
    before = _step_before(runner, "pre_forward")
    require("preprocess_state(" in before, "a step copies states in a new way")
    missed = engine.blocks(request, 1)[-1].block_id not in loads[0].dst_spec.block_ids
    return missed, f"the load {'misses' if missed else 'writes'} the running block"


@fault("mamba-stale-handoff", needs="CONNECTOR MAMBA")
def handoff_of_reused_block() -> Seen:
    """A connector is told to store a Mamba state from a block that has been given
    to another request: wrong KV."""
    engine = Subject(full(4), mamba(4), retention=DENSE, num_blocks=20)
    manager, pool, request = engine.manager, engine.pool, engine.request(range(3), 8)
    if not hasattr(manager, "take_boundary_state_offloads"):
        return False, "this vLLM hands off no state at a block's end"
    # Drafts cross the block's end, and the step's output accepts them.
    for count in (3, 2):
        manager.allocate_slots(request, count)
        request.num_computed_tokens += count
    state = engine.blocks(request, 1)[0]
    request.append_output_token_ids([3, 4, 5])
    manager.cache_blocks(request, 5)
    require(state.block_hash is not None, "the state is not cached")
    manager.allocate_slots(request, 1)
    if state.ref_cnt:
        return False, "the state's block is held"
    pool.get_new_blocks(pool.get_num_free_blocks())
    offers = manager.take_boundary_state_offloads().get(request.request_id, [])
    stale = state.block_id in [block for _, block, _ in offers]
    return stale, f"a reallocated block is {'' if stale else 'not '}handed off"


@fault("offload-unwritten-tokens", needs="OFFLOADING")
def offload_stores_unwritten() -> Seen:
    """CPU offload stores a finished request's last block although its last slots
    were never written: wrong KV."""
    tier = cpu_offload(100, offload_prompt_only=False)
    engine = Subject(full(16), connect=tier, max_batched_tokens=40)
    engine.run(range(31))  # The sampled token ends the second block.
    failed = engine.add([OTHER] * 60)
    engine.step()
    require(failed.num_computed_tokens == 40, "the prefill is not cut in a block")
    error = vllm("v1.request").RequestStatus.FINISHED_ERROR
    engine.scheduler.finish_requests(failed.request_id, error)
    engine.drain()
    stored = engine.worker.blocks_stored
    require(stored >= 3, "whole blocks are not stored")
    return stored > 3, f"3 blocks were written whole, and {stored} are stored"


@fault("offload-mtp-lookahead", needs="OFFLOADING DEEP_MTP", incidental="TWO_FULL")
def offload_stores_early_draft() -> Seen:
    """CPU offload stores a multi-module MTP drafter's block before the tokens that
    it depends on are known: wrong draft KV."""
    layers = full(16), full(16, draft=True)
    tier = cpu_offload(100)
    engine = Subject(*layers, lookahead=3, marks_draft_groups=True, connect=tier)
    request = engine.add(range(33), max_tokens=8)
    stored = engine.stored_blocks(engine.scheduler.schedule())
    first, second, *_ = (block.block_id for block in engine.blocks(request, 1))
    require(first in stored, "the drafter's first block is not stored")
    end = 32 if second in stored else 16
    return end > 30, f"of a prompt of 33 tokens, the drafter's first {end} are stored"


@fault("prefill-cut-before-lookup", needs="CACHING NIXL MAMBA")
def prefiller_hits_whole_prompt() -> None:
    """A prefiller of a Mamba hybrid stops when a prompt that ends one token past a
    block is sent twice."""
    engine = Subject(full(16), mamba(16), connect=nixl())
    engine.run(range(49))
    require(engine.lookup(range(49)) == 48, "a resent prompt gives no hit")
    params = {"kv_transfer_params": {"do_remote_decode": True}}
    engine.add(range(49), sampling={"extra_args": params})
    with crash(AssertionError):
        engine.scheduler.schedule()
