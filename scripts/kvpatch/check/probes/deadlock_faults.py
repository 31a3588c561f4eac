"""Requests that each fit the pool alone, and yet never finish."""

from typing import Any

from kvpatch.check.probes.registry import Seen, crash, fault, require
from kvpatch.check.probes.subject import OTHER, Subject, full, mamba, sliding
from kvpatch.sim import Stalled
from kvpatch.sim.connectors import cpu_offload, simple_offload


def _park(engine: Subject, requests: list[Any], num_tokens: int) -> None:
    """Start a load of `num_tokens` for each request, which no connector runs."""
    offers = dict.fromkeys(requests, (num_tokens, True))
    vars(engine.scheduler.connector).update(
        get_num_new_matched_tokens=lambda request, _: offers.pop(request, (0, False)),
        update_state_after_alloc=lambda *_, **__: None,
    )
    engine.step()
    statuses = {request.status.name for request in requests}
    require(statuses == {"WAITING_FOR_REMOTE_KVS"}, "a load is not parked")


@fault("parked-load-priority", needs="CONNECTOR PRIORITY", incidental="SIMPLE_OFFLOAD")
def priority_blocks_parked_load() -> Seen:
    """With priority scheduling, a request that outranks a finished load and has no
    room beside it stalls the engine."""
    engine = Subject(full(16), num_blocks=10, priority=True, connect=simple_offload(10))
    parked = engine.add(range(100), priority=1)
    _park(engine, [parked], 96)
    engine.add([OTHER] * 100, priority=0)
    engine.scheduler.finished_recving_kv_req_ids.add(parked.request_id)
    ran = sum(engine.step().total_num_scheduled_tokens for _ in range(10))
    return not ran, f"ten steps ran {ran} tokens"


@fault(
    "no-room-deadlock", needs="CACHING CONNECTOR MAMBA PARTIAL", incidental="OFFLOADING"
)
def loads_lack_state_copies() -> None:
    """Two prompts that come back from the CPU together leave no room to copy the
    last Mamba state of either, which stalls the engine."""
    settings: dict[str, Any] = {"unit": 4, "mamba_block_size": 16, "num_blocks": 9}
    engine = Subject(full(16), mamba(16), connect=cpu_offload(100), **settings)
    prompts = range(43), [OTHER] * 43
    for prompt in prompts:
        engine.run(prompt)
    engine.forget()
    for prompt in prompts:
        engine.add(prompt)
    with crash(Stalled):
        engine.drain()


@fault("no-room-deadlock", needs="CONNECTOR", incidental="WINDOW SIMPLE_OFFLOAD")
def failed_load_blocks_queue() -> None:
    """A failed load has no room to recompute beside a finished one, which waits
    behind it for ever."""
    layers = full(16), sliding(16, 32)
    settings: dict[str, Any] = {"max_batched_tokens": 256, "num_blocks": 35}
    engine = Subject(*layers, connect=simple_offload(2, lazy=True), **settings)
    failed, loaded = engine.add(range(200)), engine.add([OTHER] * 200)
    _park(engine, [failed, loaded], 192)
    failed.num_computed_tokens = 0
    engine.scheduler.failed_recving_kv_req_ids.add(failed.request_id)
    engine.scheduler.finished_recving_kv_req_ids.update(engine.scheduler.requests)
    with crash(Stalled):
        engine.drain()


@fault("no-room-deadlock", needs="CACHING SIMPLE_OFFLOAD PARTIAL", incidental="MAMBA")
def partial_hit_beside_stores() -> None:
    """A next turn that has no room for its hit while the last is being stored stalls
    or stops the engine."""
    settings: dict[str, Any] = {"unit": 4, "mamba_block_size": 16, "num_blocks": 6}
    engine = Subject(full(16), mamba(16), connect=simple_offload(50), **settings)
    with crash(AssertionError):
        engine.serve(range(41))
        engine.serve(range(43))


@fault("no-room-deadlock", needs="STREAMING")
def sessions_cannot_grow() -> Seen:
    """Streaming-input sessions that fill the pool wait for each other for ever."""
    engine = Subject(full(16), num_blocks=5)
    sessions = [engine.add([token] * 32, resumable=True) for token in (1, 2)]
    engine.step()
    for session in sessions:
        require(session.num_computed_tokens == 32, "a first turn does not run")
        engine.add_input(session, range(8))
    ran = sum(engine.step().total_num_scheduled_tokens for _ in range(10))
    return not ran, f"ten steps ran {ran} tokens"


@fault("lazy-offload-churn", needs="CACHING SIMPLE_OFFLOAD")
def lazy_stores_never_end() -> Seen:
    """Lazy offload to a small CPU tier copies the same blocks again and again, and
    a request that needs them can wait for ever."""
    engine = Subject(full(16), num_blocks=10, connect=simple_offload(3, lazy=True))
    engine.run(range(140))
    jobs = [engine.step().kv_connector_metadata for _ in range(40)]
    stored = sum(len(job.store_gpu_blocks) for job in jobs)
    require(stored > 0, "nothing is offloaded")
    return stored > 9, f"an idle engine makes {stored} copies of 9 blocks"


@fault("paused-session-blocks", needs="STREAMING")
def paused_session_keeps_pool() -> None:
    """A request waits for ever for the blocks of a paused streaming session."""
    engine = Subject(full(16), num_blocks=5)
    engine.add(range(48), resumable=True)
    engine.step()
    request = engine.add([OTHER] * 48)
    with crash(Stalled):
        engine.drain(until=request.is_finished)
