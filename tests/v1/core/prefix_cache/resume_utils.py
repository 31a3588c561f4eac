# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A real scheduler under sparse retention, with a worker that samples zeros."""

import itertools

import torch

from tests.v1.core.test_prefix_caching import make_request
from tests.v1.core.utils import create_scheduler, new_kv_cache_group
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput

BLOCK_SIZE = 128
END_OF_TURN = 99_999


def text(length: int, seed: int = 1) -> list[int]:
    return [seed] * length


class Server:
    """Full attention beside Mamba, or beside a sliding window of one block."""

    def __init__(
        self,
        kind,
        unit=BLOCK_SIZE,
        num_blocks=200,
        exports=False,
        has_full_attention=True,
        attention_block_size=BLOCK_SIZE,
        unit_blocks=False,
        **settings,
    ):
        init_none_hash(sha256)
        base = create_scheduler(enable_prefix_caching=True, block_size=BLOCK_SIZE)
        base.vllm_config.model_config.max_model_len = 8192
        spec = AttentionSpec(
            block_size=attention_block_size,
            num_kv_heads=1,
            head_size=1,
            dtype=torch.float32,
        )
        layer = SlidingWindowManager.layer_config(spec, sliding_window=BLOCK_SIZE)
        if kind == "mamba":
            layer = MambaManager.layer_config(
                MambaSpec(
                    block_size=unit if unit_blocks else BLOCK_SIZE,
                    shapes=((1,),),
                    dtypes=(torch.float32,),
                ),
                enable_prefix_caching=True,
                num_prefill_checkpoint_blocks=int(exports),
                prefill_checkpoint_alignment=16,
                page_tokens=BLOCK_SIZE if unit_blocks else None,
            )
        groups = [new_kv_cache_group(["full"], spec), new_kv_cache_group([kind], layer)]
        groups = groups if has_full_attention else groups[1:]
        settings.update(
            prefix_cache_retention_interval=0, cache_hit_alignment_tokens=unit
        )
        config = KVCacheConfig(num_blocks, [], groups, **settings)
        self.scheduler = Scheduler(
            base.vllm_config, config, base.structured_output_manager, BLOCK_SIZE, unit
        )
        self.manager = self.scheduler.kv_cache_manager
        self.pool = self.manager.block_pool
        self.unit = unit
        self.chunks: list[int] = []
        self._names = map(str, itertools.count())
        self._seeds = itertools.count(10_000)

    def add(self, prompt, max_tokens=1, **kwargs):
        request = make_request(next(self._names), prompt, self.unit, sha256, **kwargs)
        request.max_tokens = max_tokens
        assert request.sampling_params is not None
        request.sampling_params.update_from_generation_config({}, END_OF_TURN)
        self.scheduler.add_request(request)
        self.chunks = []
        return request

    def step(self):
        output = self.scheduler.schedule()
        self.chunks.append(output.total_num_scheduled_tokens)
        names = list(output.num_scheduled_tokens)
        sampled = [
            [] if self.scheduler.requests[name].is_prefill_chunk else [0]
            for name in names
        ]
        result = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        self.scheduler.update_from_output(output, result)

    def lookup(self, prompt):
        self.manager.new_step_starts()
        request = make_request("lookup", prompt, self.unit, sha256)
        return self.manager.get_num_cached_tokens(request)

    def serve(self, prompt, max_tokens=1):
        """Runs a request to its end, and returns its hit."""
        hit = self.lookup(prompt)
        request = self.add(prompt, max_tokens)
        while not request.is_finished():
            self.step()
            assert self.chunks[-1], "The request is stuck."
        return hit

    def evict_spare_blocks(self):
        """What a full pool does between two requests."""
        self.pool.evict_blocks({b.block_id for b in self.pool.blocks if b.is_spare})

    def serve_others(self, num_blocks):
        """One-off prompts, whose full attention takes that many blocks."""
        for _ in range(num_blocks // 10):
            self.serve(text(10 * BLOCK_SIZE + 80, next(self._seeds)))

    def fill(self):
        self.serve_others(2 * self.pool.num_gpu_blocks)
