"""Faults in the transfer of a request's KV from one engine to another."""

from types import SimpleNamespace
from typing import Any

from kvpatch.check.probes.registry import Seen, fault, require
from kvpatch.check.probes.subject import Subject, full, mamba, sliding
from kvpatch.sim import step_result
from kvpatch.sim.capabilities import vllm
from kvpatch.sim.connectors import nixl

_PACKAGE = "distributed.kv_transfer.kv_connector.v1.nixl"


def _start_load(engine: Subject, length: int, loaded: int) -> tuple[Any, Any]:
    """Return a request that is offered an asynchronous load, and its first step."""
    offers = iter([(loaded, True)])
    connector = engine.scheduler.connector
    connector.get_num_new_matched_tokens = lambda *_: next(offers, (0, False))
    return engine.add(range(length)), engine.scheduler.schedule()


def _prefill_request(engine: Subject, length: int, **params: Any) -> Any:
    extra_args = {"kv_transfer_params": {"do_remote_decode": True} | params}
    return engine.add(range(length), sampling={"extra_args": extra_args})


@fault("last-token-window", needs="CONNECTOR HYBRID", incidental="NIXL WINDOW")
def decoder_lacks_window() -> Seen:
    """A decoder that has loaded a whole prompt computes its last token with a null
    block in the window: wrong KV."""
    engine = Subject(full(16), sliding(16, 128), connect=nixl())
    request, _ = _start_load(engine, length=207, loaded=207)
    count = len(engine.blocks(request, 1))
    return count < 9, f"{count} blocks are loaded for a window that spans 9"


@fault("unsent-window-blocks", needs="CACHING CONNECTOR WINDOW DEEP_MTP")
def decoder_caches_unsent_block() -> Seen:
    """Beside multi-module MTP, a decoder caches a block below the window that was
    never sent: wrong KV."""
    engine = Subject(full(16), sliding(16, 32), lookahead=4)
    request = engine.request(range(97))
    request.kv_transfer_params = {"do_remote_prefill": True}
    engine.manager.allocate_slots(request, 0, num_external_computed_tokens=97)
    held = len(engine.blocks(request, 1))
    return held > 3, f"it holds {held} blocks, of which 3 are sent"


@fault("whole-prompt-state-load", needs="CONNECTOR MAMBA", incidental="NIXL")
def state_loaded_at_prompt_end() -> Seen:
    """After a load of a whole prompt, its last token goes into Mamba's state a second
    time: wrong KV."""
    engine = Subject(full(16), mamba(16), connect=nixl())
    _, output = _start_load(engine, length=40, loaded=40)
    is_loaded = not output.num_scheduled_tokens
    return is_loaded, f"the load is {'started' if is_loaded else 'declined'}"


@fault("failed-load-window", needs="CONNECTOR HYBRID", incidental="NIXL WINDOW")
def failed_load_keeps_nulls() -> Seen:
    """A model whose every layer has a window resumes a failed load above null
    blocks: wrong KV."""
    engine = Subject(sliding(16, 32), connect=nixl())
    engine.override(recompute_kv_load_failures=True)
    request, output = _start_load(engine, length=100, loaded=96)
    failure = vllm("v1.outputs").KVConnectorOutput(
        finished_recving={request.request_id},
        invalid_block_ids={block.block_id for block in engine.blocks(request, 0)},
    )
    engine.scheduler.update_from_output(output, step_result({}, failure))
    engine.drain()
    resumed = engine.hits[request.request_id]
    return resumed > 0, f"with nothing loaded, it resumes at {resumed}"


@fault("nixl-host-buffer-save", needs="NIXL NIXL_HOST_BUFFER")
def host_buffer_saved_early() -> Seen:
    """With kv_buffer_device=cpu, NIXL sends a block as it was before the last step
    that wrote to it: wrong KV."""
    engine = Subject(full(16), max_batched_tokens=40, connect=nixl())
    engine.scheduler.connector.connector_scheduler.use_host_buffer = True
    request = _prefill_request(engine, 60)
    engine.step()
    shared = engine.blocks(request, 0)[-1].block_id
    saves = engine.step().kv_connector_metadata.reqs_to_save
    require(request.request_id in saves, "the last step saves nothing")
    is_saved = shared in saves[request.request_id].local_block_ids[0]
    return not is_saved, f"the second step {'saves' if is_saved else 'skips'} it"


@fault("nixl-read-back", needs="NIXL NIXL_READ_BACK")
def read_back_shifts_blocks() -> Seen:
    """With bidirectional_kv_xfer, a prefiller takes the last blocks of a longer text
    for those of its prompt: wrong KV."""
    settings = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
    engine = Subject(full(16), connect=nixl(**settings))
    peer = dict.fromkeys(("engine_id", "request_id", "host", "port"), "unused")
    peer = {f"remote_{name}": value for name, value in peer.items()}
    blocks = {"remote_block_ids": [[1, 2, 3, 4, 5]], "remote_num_tokens": 80}
    request = _prefill_request(engine, 40, **peer, **blocks)
    read, _ = engine.scheduler.connector.get_num_new_matched_tokens(request, 0)
    return read > 0, f"a prompt of 40 tokens reads {read} from the end of 80"


@fault("nixl-empty-group", needs="NIXL CHUNKED")
def read_pairs_empty_group() -> Seen:
    """A NIXL read fails if one group needs no block, as at the end of a local chunk."""
    worker = vllm(f"{_PACKAGE}.base_worker").NixlBaseConnectorWorker
    stub = SimpleNamespace(_has_mamba=False)
    _, remote = worker._apply_prefix_caching(stub, [[1], []], [[2], [0, 3]], 1, 1)
    return bool(remote[1]), f"no block is paired with {len(remote[1])}"
