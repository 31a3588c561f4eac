# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Hits from the CPU on hybrid layouts, with the real scheduler and CPU manager."""

import random
from itertools import count
from typing import Any

import pytest
import torch

from tests.v1.kv_connector.unit.utils import (
    create_model_runner_output,
    create_scheduler,
    create_vllm_config,
)
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingWorkerMetadata,
)
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import (
    get_request_block_hasher,
    init_none_hash,
    resolve_cache_hit_alignment_tokens,
    resolve_kv_cache_block_sizes,
)
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    DFlashSlidingWindowManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheTensor,
    MambaSpec,
)
from vllm.v1.kv_offload.base import (
    OffloadPolicy,
    RequestOffloadingContext,
    make_offload_key,
)
from vllm.v1.request import Request

pytestmark = pytest.mark.cpu_test

NUM_BLOCKS = 1000
PAGE_BYTES = 1 << 16


def layer(kind: str, block_size: int, window: int = 0):
    if kind == "mamba":
        state = MambaSpec(block_size=block_size, shapes=((1,),), dtypes=(torch.uint8,))
        return MambaManager.layer_config(state, enable_prefix_caching=True)
    spec = AttentionSpec(
        block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float32
    )
    if kind == "full":
        return FullAttentionManager.layer_config(spec)
    if kind == "chunked":
        return ChunkedLocalAttentionManager.layer_config(
            spec, attention_chunk_size=window
        )
    manager = DFlashSlidingWindowManager if kind == "dflash" else SlidingWindowManager
    return manager.layer_config(spec, sliding_window=window)


class Engine:
    """Ends each transfer at once, and notes its (group, block index) pairs."""

    offloads_prompt_only = True

    def __init__(
        self,
        layers,
        num_chunks=1000,
        blocks_per_chunk=1,
        policy="adaptive",
        share=0.05,
        **cache_settings,
    ):
        config = create_vllm_config(
            max_num_batched_tokens=1024,
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config={
                "cpu_bytes_to_use": num_chunks * blocks_per_chunk * PAGE_BYTES,
                "blocks_per_chunk": blocks_per_chunk,
                "offload_prompt_only": self.offloads_prompt_only,
            },
            disable_hybrid_kv_cache_manager=False,
        )
        config.scheduler_config.async_scheduling = False
        if trigger := cache_settings.pop("store_trigger", None):
            extra = config.kv_transfer_config.kv_connector_extra_config
            extra.pop("offload_prompt_only", None)
            extra["store_trigger"] = trigger
        groups = [KVCacheGroup.from_layers({str(i): x}) for i, x in enumerate(layers)]
        vars(config.cache_config).update(
            {"prefix_cache_retention_interval": 0} | cache_settings,
            block_size=min(group.block_size for group in groups),
        )
        cache = KVCacheConfig(
            num_blocks=NUM_BLOCKS,
            kv_cache_tensors=[
                KVCacheTensor(
                    size=NUM_BLOCKS * PAGE_BYTES,
                    layers=["0"],
                    layer_stride=NUM_BLOCKS * PAGE_BYTES,
                    block_stride=PAGE_BYTES,
                )
            ],
            kv_cache_groups=groups,
            prefix_cache_resume_policy=policy,
            prefix_cache_extra_share=share,
            prefix_cache_retention_interval=(
                config.cache_config.prefix_cache_retention_interval
            ),
        )
        block_size, hash_size = resolve_kv_cache_block_sizes(cache, config)
        cache.hash_block_size = hash_size
        cache.cache_hit_alignment_tokens = resolve_cache_hit_alignment_tokens(
            cache, config, block_size, hash_size
        )
        self.scheduler: Any = create_scheduler(
            config, NUM_BLOCKS, cache, hash_size, block_size
        )
        connector: Any = self.scheduler.connector
        self.manager = connector.connector_scheduler.manager
        init_none_hash(sha256)
        self.hasher = get_request_block_hasher(hash_size, sha256)
        self.names = map(str, count())

    def serve(self, prompt, max_tokens=1, **transfer_params) -> int:
        """Serve `prompt` from an empty GPU cache, and return its hit."""
        scheduler = self.scheduler
        assert scheduler.reset_prefix_cache()
        params = SamplingParams(
            max_tokens=max_tokens, extra_args={"kv_transfer_params": transfer_params}
        )
        scheduler.add_request(
            Request(
                next(self.names), list(prompt), params, None, block_hasher=self.hasher
            )
        )
        self.stored: set[tuple[int, int]] = set()
        self.loaded: set[tuple[int, int]] = set()
        hits = []
        while scheduler.has_requests():
            output = scheduler.schedule()
            hits += [new.num_computed_tokens for new in output.scheduled_new_reqs]
            meta = output.kv_connector_metadata
            for job in meta.store_jobs.values():
                self.stored |= self._positions(job.src_spec)
            for job in meta.load_jobs.values():
                self.loaded |= self._positions(job.dst_spec)
            result = create_model_runner_output(
                scheduler.running,
                finished_recving={job.req_id for job in meta.load_jobs.values()},
                kv_connector_worker_meta=OffloadingWorkerMetadata(
                    dict.fromkeys(meta.load_jobs | meta.store_jobs, 1)
                ),
            )
            result.sampled_token_ids = [
                [] if request.is_prefill_chunk else [0] for request in scheduler.running
            ]
            scheduler.update_from_output(output, result)
        return hits[0]

    def evict(self, prefix, group: int) -> None:
        """Drop from the CPU the chunk that ends `prefix`."""
        request = Request(
            "", list(prefix), SamplingParams(), None, block_hasher=self.hasher
        )
        self.manager._policy.remove(make_offload_key(request.block_hashes[-1], group))

    @staticmethod
    def _positions(spec) -> set[tuple[int, int]]:
        return {
            (group, first + i)
            for group, (first, size) in enumerate(
                zip(spec.block_indices, spec.group_sizes)
            )
            for i in range(size)
        }


def random_groups(rng: random.Random) -> list[tuple[str, int, int]]:
    """Each group's kind, block size and window. The largest block has 16 tokens."""
    kinds = rng.sample(["mamba", "swa", "swa", "dflash"], rng.randint(1, 3))
    groups = [("full", rng.choice([8, 16]) if "mamba" in kinds else 16, 0)]
    for kind in kinds:
        size = 16 if kind == "mamba" else rng.choice([4, 8, 16])
        groups.append((kind, size, size * rng.randint(1, 4) + rng.choice([0, 1, 3])))
    return groups


@pytest.mark.parametrize("seed", range(40))
def test_what_is_stored_is_what_a_lookup_asks_for(seed: int):
    rng = random.Random(seed)
    groups = random_groups(rng)
    engine = Engine([layer(*group) for group in groups], policy="fixed")
    hit = 16 * rng.randint(1, 9)
    length = hit + rng.choice([1, 2, 3, 9, 15])
    engine.serve(range(length))
    stored = engine.stored

    assert engine.serve(range(length)) == hit
    # Full attention is stored whole, and so is a window with a larger block.
    sparse = [i for i, (_, size, _) in enumerate(groups) if i and size <= groups[0][1]]
    assert not [key for key in stored - engine.loaded if key[0] in sparse]
    assert engine.serve([*range(length), *[0] * rng.randint(1, 80)]) == hit


def test_chunked_local_hit_asks_only_for_its_attention_chunk():
    engine = Engine([layer("full", 4), layer("chunked", 4, 16)])
    engine.serve(range(22))
    engine.evict(range(16), group=1)
    assert engine.serve(range(22)) == 20


def test_dflash_blocks_that_a_load_skips_are_not_stored():
    """A hit of 32 holds blocks 4 to 7, and a request of 40 tokens loads 6 and 7."""
    engine = Engine(
        [layer("full", 16), layer("dflash", 4, 16)],
        prefix_cache_retention_interval=None,
    )
    engine.serve(range(40))
    engine.manager.on_new_request = lambda _: RequestOffloadingContext(
        OffloadPolicy.REQUEST_LEVEL
    )
    assert engine.serve(range(40)) == 32
    assert {index for group, index in engine.loaded if group} == {6, 7}
    assert not engine.stored


@pytest.mark.parametrize("seed", range(40))
def test_hit_lands_on_the_unit(seed: int):
    rng = random.Random(seed)
    groups = [("full", 16, 0), *random_groups(rng)[1:]]
    engine = Engine([layer(*group) for group in groups], prefix_match_unit=2)
    hit = 2 * rng.randint(1, 75)
    length = hit + 1
    engine.serve(range(length))

    assert engine.serve(range(length)) == hit
    assert engine.serve([*range(length), *[0] * rng.randint(1, 80)]) == hit


def test_no_tail_is_stored_where_only_preemption_stores():
    layers = [layer("full", 16), layer("swa", 4, 9)]
    engine = Engine(layers, prefix_match_unit=2, store_trigger="on_preemption")
    engine.serve(range(43))
    assert not engine.stored


def test_partial_tail_needs_its_whole_window():
    """Blocks 6 and 7 serve a hit of 32, and blocks 8 to 10 one of 42."""
    engine = Engine([layer("full", 16), layer("swa", 4, 9)], prefix_match_unit=2)
    engine.serve(range(43))
    assert {index for group, index in engine.stored if group} == {6, 7, 8, 9, 10}
    engine.evict(range(36), group=1)
    assert engine.serve(range(43)) == 32


@pytest.mark.parametrize("policy, hit", [("adaptive", 1024), ("fixed", 0)])
def test_tier_gets_the_points_of_the_policy(policy: str, hit: int):
    """The next turn replaces the tokens that end the prompt's last block."""
    engine = Engine([layer("full", 64), layer("swa", 16, 20)], policy=policy)
    engine.serve(range(1090))
    assert engine.serve([*range(1086), *[0] * 50]) == hit


def chat(name: int, length: int) -> range:
    return range(1000 * name, 1000 * name + length)


def test_next_turn_frees_the_room_of_a_partial_tail():
    """Each turn adds only a tail of two chunks, and the share has room for two."""
    layers = [layer("full", 32), layer("mamba", 32)]
    engine = Engine(layers, num_chunks=16, share=0.25, prefix_match_unit=2)
    engine.serve(chat(0, 65))
    for length in range(67, 96, 2):
        assert engine.serve(chat(1, length)) == (length - 3 if length > 67 else 0)
    assert engine.serve(chat(0, 65)) == 64


def test_extra_points_keep_to_their_share():
    """Twelve chats fill 24 of 30 chunks, and their tails would need 24 more."""
    layers = [layer("full", 32), layer("mamba", 32)]
    engine = Engine(layers, num_chunks=30, share=0.15, prefix_match_unit=2)
    for name in range(12):
        engine.serve(chat(name, 41))
    assert engine.serve(chat(11, 41)) == 40
    assert engine.serve(chat(0, 41)) == 32


@pytest.mark.parametrize("policy", ["adaptive", "fixed"])
def test_earlier_turns_give_way_once_hits_are_lost(policy: str):
    """The tier holds twelve chats, but not with their earlier turns' windows."""
    layers = [layer("full", 16), *[layer("swa", 16, 17)] * 7]
    engine = Engine(layers, num_chunks=320, policy=policy)
    for start in (17, 81, 145):
        hits = []
        for name in range(12):
            hits.append(engine.serve(chat(name, start)))
            for length in range(start + 16, start + 64, 16):
                engine.serve(chat(name, length))
    assert hits.count(128) >= 6 if policy == "adaptive" else not any(hits)


def test_a_turn_keeps_the_chunks_that_it_shares_with_the_one_before():
    """Each turn moves the window by a quarter, in a tier that is losing hits."""
    engine = Engine([layer("full", 16), *[layer("swa", 16, 65)] * 7], num_chunks=100)
    for name in [*range(4)] * 3:
        assert engine.serve(chat(name, 161)) == 0
    engine.serve(chat(4, 161))
    for length in range(177, 300, 16):
        assert engine.serve(chat(4, length)) == length - 17
        engine.serve(chat(length, 17))


def engine_that_loses_hits(full_block_size: int = 16) -> Engine:
    layers = [layer("full", full_block_size), *[layer("swa", 16, 129)] * 3]
    engine = Engine(layers, num_chunks=140)
    for name in [*range(10, 16)] * 3:
        assert engine.serve(chat(name, 257)) == 0
    return engine


def test_giving_up_a_turn_leaves_another_conversations_window_whole():
    """They share the chunks from 256 to 304, above their junction."""
    engine = engine_that_loses_hits(full_block_size=64)
    ours, theirs = ([*chat(0, 304), *chat(name, 81)] for name in (1, 2))
    for prompt in (ours, theirs, [*theirs, *chat(3, 192)], chat(4, 257)):
        engine.serve(prompt)
    assert engine.serve([*ours, *chat(5, 20)]) == 384


def test_a_turn_that_stores_nothing_supersedes_nothing():
    engine = engine_that_loses_hits()
    engine.serve(chat(0, 257))
    for name in (1, 2):
        assert (
            engine.serve([*chat(0, 257), *chat(name, 50)], max_offload_tokens=0) == 256
        )
        engine.serve(chat(name, 257))


def test_a_tier_with_no_room_serves():
    engine = Engine([layer("full", 16), layer("swa", 16, 17)], num_chunks=0.5)
    assert [engine.serve(range(40)) for _ in range(2)] == [0, 0]


def test_a_next_turn_that_hits_only_a_system_prompt_makes_it_a_junction():
    engine = engine_that_loses_hits()
    system = [*chat(0, 160)]
    first = [*system, *chat(1, 257)]
    engine.serve(first)
    engine.evict(first[:176], group=0)
    engine.evict(first[:416], group=1)
    for prompt in ([*first, *chat(2, 160)], chat(3, 257)):
        engine.serve(prompt)
    assert engine.serve([*system, *chat(4, 100)]) == 160
