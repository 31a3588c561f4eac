"""Faults in scheduling a step: preemption, padding and steps in flight."""

from typing import Any
from unittest import mock

from kvpatch.check.probes.registry import Seen, crash, fault, require
from kvpatch.check.probes.subject import OTHER, Subject, full, mamba, sliding
from kvpatch.sim import Group, Stalled, min_blocks
from kvpatch.sim.capabilities import has_module, vllm
from kvpatch.sim.simulator import REPLY_TOKEN


@fault("preempted-step-blocks", needs="CACHING PRIORITY", incidental="THRESHOLD")
def preempted_step_cached() -> Seen:
    """With priority scheduling, blocks stay cached for a step that was taken back
    and never wrote them: wrong KV."""
    engine = Subject(full(16), priority=True, chunk_limit=64)
    low = engine.add(range(1000), priority=1)
    # Some releases apply the threshold only when requests compete.
    engine.add([OTHER], max_tokens=8, priority=0)
    engine.step()
    engine.add([OTHER] * 16, max_tokens=8, priority=0)
    engine.step()
    written, pool = low.num_computed_tokens, engine.manager.block_pool
    pool.get_new_blocks(pool.get_num_free_blocks() - 4)
    # `low` takes the last blocks for its next chunk, and then the newest needs one.
    engine.step()
    require(low.num_preemptions == 1, "the request was not preempted")
    hit = engine.lookup(range(1000))
    require(hit > 0, "a cached prefix gives no hit")
    return hit > written, f"{written} written tokens hit {hit}"


@fault("pass-over-waiting-copy", needs="CACHING MAMBA")
def waiting_hit_ends_admission() -> Seen:
    """A request that must wait a step for its hit holds up every request behind it."""
    engine = Subject(full(16), mamba(16))
    prompts = range(20), range(20), [OTHER] * 10
    first, twin, other = (engine.add(prompt).request_id for prompt in prompts)
    ran = engine.step().num_scheduled_tokens
    require(first in ran and twin not in ran, "the second of two twins does not wait")
    return other not in ran, f"{len(ran)} of the 2 requests that could start did"


@fault("bidirectional-image-split", needs="IMAGES THRESHOLD")
def image_over_threshold() -> Seen:
    """An image that must prefill in one step is split, or waits forever, if it is
    longer than the long-prefill threshold."""
    inputs = vllm("multimodal.inputs")
    engine = Subject(
        full(16), bidirectional_images=True, encoder_budget=200, chunk_limit=32
    )
    for token in range(2):
        image = inputs.MultiModalFeatureSpec(
            data=inputs.MultiModalKwargsItem.dummy(),
            modality="image",
            identifier=str(token),
            mm_position=inputs.PlaceholderRange(offset=8, length=40),
        )
        engine.add([token] * 60, mm_features=[image])
    with crash(Stalled):
        engine.drain()
        ends = sorted(engine.chunk_ends)
        split = any(8 < end < 48 for end in ends)
        return split, f"an image lies from 8 to 48, and chunks end at {ends}"


@fault("connector-refused-load", needs="CACHING PARTIAL CONNECTOR", incidental="MAMBA")
def refused_load_keeps_cut_hit() -> Seen:
    """A hit that was cut for a load stays cut when the auxiliary output connector
    refuses that load: wrong KV."""
    module = "distributed.aux_output_connector"
    if not has_module(module) or not hasattr(
        vllm(f"{module}.connector").AuxOutputSchedulerConnector, "cap_external_hit"
    ):
        return False, "nothing refuses a load in this vLLM"
    engine = Subject(full(16), mamba(16), unit=4)
    engine.prefill(range(41), [40])
    require(engine.lookup(range(60)) == 40, "a cached prompt gives no partial hit")
    engine.add(range(60))
    engine.override(
        connector=mock.Mock(
            supports_divergent_local_hybrid_hits=False,
            get_num_new_matched_tokens=lambda *_: (16, False),
        ),
        aux_output_connector=mock.Mock(
            max_cache_hit=lambda _: None, cap_external_hit=lambda *_: 0
        ),
    )
    (admitted,) = engine.scheduler.schedule().scheduled_new_reqs
    hit = admitted.num_computed_tokens
    return hit not in (0, 40), f"the state is cached at 40, and the hit is {hit}"


@fault("deferred-free-preemption", needs="CONNECTOR OVERLAP")
def deferred_free_preempts_all() -> Seen:
    """With async scheduling and a KV consumer, a full pool preempts every request."""
    engine = Subject(full(16), num_blocks=3, async_scheduling=True)
    engine.override(defer_block_free=True)
    requests = [engine.add([token] * 16, max_tokens=8) for token in range(2)]
    require(len(engine.step().num_scheduled_tokens) == 2, "the prompts do not fit")
    # Each needs a second block, and neither's first is free until its step ends.
    engine.step()
    preempted = sum(request.num_preemptions for request in requests)
    return preempted == 2, f"{preempted} of 2 requests were preempted"


@fault("mamba-free-old-states", needs="MAMBA OVERLAP")
def mamba_states_pile_up() -> Seen:
    """With async scheduling, a prefill holds one Mamba state for each of its chunks."""
    engine = Subject(full(16), mamba(16), async_scheduling=True, max_batched_tokens=32)
    request = engine.add(range(400))
    for _ in range(10):
        engine.step()
    require(request.num_computed_tokens == 320, "the prefill was not chunked")
    held = len(engine.blocks(request, 1))
    return held > 3, f"{held} states are held after 10 chunks"


@fault("clipped-spec-padding", needs="MAMBA DRAFTER", incidental="PARTIAL")
def clipped_draft_padding() -> Seen:
    """The Mamba split clips a padded decode row, which then has more draft tokens
    than positions."""
    engine = Subject(full(16), mamba(16), unit=2)
    engine.add(range(31), max_tokens=8)
    for _ in range(4):
        engine.step()
    require(engine.lookup(range(31)) == 30, "a resent prompt gives no partial hit")
    engine.override(num_spec_tokens=3)
    name = engine.add(range(31)).request_id
    step = engine.scheduler.schedule()
    positions = step.num_scheduled_tokens[name]
    drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
    return drafts >= positions, f"a row of {positions} has {drafts} draft tokens"


@fault("streaming-stale-hash", needs="CACHING STREAMING")
def streaming_stale_key() -> Seen:
    """Streaming input is cached under the key of the sampled token that it replaced:
    wrong KV."""
    engine = Subject(full(16))
    session = engine.add(range(15), resumable=True)
    engine.step()
    engine.step()
    require(session.num_tokens == 16, "the session sampled no token")
    engine.add_input(session, [OTHER] * 8)
    engine.step()
    require(session.all_token_ids[15] == OTHER, "the sampled token was kept")
    hit = engine.lookup([*range(15), REPLY_TOKEN, 0])
    return hit > 0, f"a prompt with the replaced token hits {hit}"


@fault("small-budget-stall", needs="CACHING MAMBA")
def small_budget_stalls_prefill() -> Seen:
    """A Mamba hybrid's prefill waits for as long as other requests leave it less of
    the token budget than a block."""
    engine = Subject(full(32), mamba(32), max_batched_tokens=33)
    for token in range(2):
        engine.add([OTHER + token], max_tokens=100)
    require(len(engine.step().num_scheduled_tokens) == 2, "the decodes do not start")
    request = engine.add(range(100), max_tokens=100)
    for _ in range(20):
        engine.step()
    done = min(request.num_computed_tokens, 100)
    return done < 100, f"20 steps beside two decodes prefill {done} of 100 tokens"


def _longest_prompt_stalls(*groups: Group, length: int, **settings: Any) -> Seen:
    """Serve a prompt of `length` in the smallest pool that start-up accepts."""
    roomy = Subject(*groups, **settings)
    roomy.run(range(length))
    smallest = min_blocks(roomy.layout)
    try:
        Subject(*groups, num_blocks=smallest, **settings).run(range(length))
    except Stalled:
        return True, f"{length} tokens never finish in {smallest} blocks"
    return False, f"{length} tokens finish in {smallest} blocks"


@fault("null-block-capacity")
def smallest_pool_lacks_null_block() -> Seen:
    """Start-up's smallest pool leaves out the null block, so its longest prompt
    waits forever."""
    return _longest_prompt_stalls(full(16), length=127, max_model_len=128)


@fault("smallest-pool-fits", needs="CACHING MAMBA OVERLAP", incidental="DRAFT_KV")
def smallest_pool_lacks_async_state() -> Seen:
    """With async scheduling and a drafter, start-up's smallest pool has no room for
    the Mamba state of a step in flight, so a long prompt never finishes."""
    return _longest_prompt_stalls(
        *(full(16), mamba(16), mamba(16), mamba(16)),
        length=250,
        max_model_len=256,
        max_batched_tokens=32,
        lookahead=1,
        async_scheduling=True,
    )


@fault("smallest-pool-fits", needs="CACHING MAMBA OVERLAP PARTIAL")
def smallest_pool_lacks_partial_state() -> Seen:
    """With a unit and async scheduling, a Mamba hybrid's longest prompt never
    finishes in start-up's smallest pool."""
    return _longest_prompt_stalls(
        *(full(64), mamba(64), mamba(64), mamba(64)),
        length=1000,
        max_model_len=1024,
        max_batched_tokens=320,
        unit=16,
        async_scheduling=True,
    )


@fault("smallest-pool-fits", needs="WINDOW DRAFTER")
def smallest_pool_lacks_lookahead() -> Seen:
    """Start-up's smallest pool has no room for a drafter's slots beside a window and
    a whole chunk, so a long prompt never finishes."""
    layers = full(1024), sliding(16, 32)
    return _longest_prompt_stalls(
        *layers, length=1000, max_model_len=1024, max_batched_tokens=33, spec_tokens=3
    )
