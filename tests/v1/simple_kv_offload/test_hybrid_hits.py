# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Hits from the CPU beside a sliding window, with the real scheduler."""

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
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheTensor,
)
from vllm.v1.request import Request
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata

pytestmark = pytest.mark.cpu_test

NUM_BLOCKS = 200
PAGE_BYTES = 1 << 10
UNIT = 2


class Engine:
    """Full attention and a window, in blocks of 32. Transfers end at once."""

    def __init__(self, num_cpu_blocks: int, window: int = 33, **cache_fields):
        config = create_vllm_config(
            block_size=32,
            max_num_batched_tokens=1024,
            kv_connector="SimpleCPUOffloadConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"cpu_bytes_to_use": num_cpu_blocks * PAGE_BYTES},
            disable_hybrid_kv_cache_manager=False,
        )
        config.scheduler_config.async_scheduling = False
        config.cache_config.prefix_match_unit = UNIT
        spec = AttentionSpec(
            block_size=32, num_kv_heads=1, head_size=1, dtype=torch.float32
        )
        layers = {
            "full": FullAttentionManager.layer_config(spec),
            "swa": SlidingWindowManager.layer_config(spec, sliding_window=window),
        }
        size = NUM_BLOCKS * PAGE_BYTES
        cache = KVCacheConfig(
            num_blocks=NUM_BLOCKS,
            kv_cache_tensors=[
                KVCacheTensor(
                    size=size,
                    layers=["full"],
                    layer_stride=size,
                    block_stride=PAGE_BYTES,
                )
            ],
            kv_cache_groups=[
                KVCacheGroup.from_layers({k: v}) for k, v in layers.items()
            ],
            prefix_cache_retention_interval=0,
            **cache_fields,
        )
        cache.hash_block_size = cache.cache_hit_alignment_tokens = UNIT
        self.scheduler: Any = create_scheduler(config, NUM_BLOCKS, cache, UNIT, 32)
        init_none_hash(sha256)
        self.hasher = get_request_block_hasher(UNIT, sha256)
        self.names = map(str, count())

    def serve(self, prompt) -> int:
        """Serve `prompt` from an empty GPU cache, and return its hit."""
        scheduler = self.scheduler
        assert scheduler.reset_prefix_cache()
        params = SamplingParams(max_tokens=1)
        scheduler.add_request(
            Request(
                next(self.names), list(prompt), params, None, block_hasher=self.hasher
            )
        )
        hits = []
        while scheduler.has_requests():
            output = scheduler.schedule()
            hits += [new.num_computed_tokens for new in output.scheduled_new_reqs]
            meta = output.kv_connector_metadata
            result = create_model_runner_output(
                scheduler.running,
                finished_recving=set(meta.load_event_to_reqs.get(meta.load_event, ())),
                kv_connector_worker_meta=SimpleCPUOffloadWorkerMetadata(
                    {meta.store_event: 1} if meta.store_gpu_blocks else {}
                ),
            )
            scheduler.update_from_output(output, result)
        return hits[0]


def chat(name: int, length: int) -> range:
    return range(1000 * name, 1000 * name + length)


def test_next_turn_frees_the_room_of_a_partial_tail():
    """Each turn adds only a tail of two blocks."""
    engine = Engine(num_cpu_blocks=14, prefix_cache_extra_share=0.5)
    engine.serve(chat(0, 33))
    for length in range(35, 64, 2):
        assert engine.serve(chat(1, length)) == (length - 3 if length > 35 else 0)
    assert engine.serve(chat(0, 33)) == 32


def test_extra_points_keep_to_their_share():
    """Twelve chats fill 24 of 32 blocks, and their tails would need 24 more."""
    engine = Engine(num_cpu_blocks=33, prefix_cache_extra_share=0.15)
    for name in range(12):
        engine.serve(chat(name, 41))
    assert engine.serve(chat(11, 41)) == 40
    assert engine.serve(chat(0, 41)) == 32


def test_giving_up_a_turn_leaves_another_conversations_window_whole():
    """Both windows reach into a prefix that only the CPU knows they share."""
    engine = Engine(num_cpu_blocks=80, window=129)
    for name in [*range(10, 18)] * 3:
        assert engine.serve(chat(name, 353)) == 0
    for length in range(129, 800, 128):
        engine.serve(chat(9, length))
    ours, theirs = ([*chat(0, 256), *chat(name, 97)] for name in (1, 2))
    for prompt in (ours, theirs, [*theirs, *chat(3, 160)], chat(4, 353)):
        engine.serve(prompt)
    assert engine.serve([*ours, *chat(5, 20)]) == 352
