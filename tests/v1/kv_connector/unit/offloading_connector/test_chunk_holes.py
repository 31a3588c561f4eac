# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import torch

from tests.v1.kv_connector.unit.offloading_connector.utils import (
    generate_store_output,
    make_kv_cache_group,
    sliding_window_layer,
)
from tests.v1.kv_connector.unit.utils import EOS_TOKEN_ID
from vllm.v1.kv_cache_interface import AttentionSpec


def test_chunk_is_not_stored_with_a_hole_that_a_shorter_hit_reads(request_runner):
    page = dict(block_size=4, num_kv_heads=1, head_size=1, dtype=torch.float32)
    groups = [
        make_kv_cache_group(["full"], AttentionSpec(**page)),
        make_kv_cache_group(["swa"], sliding_window_layer(**page, sliding_window=13)),
    ]
    runner = request_runner(
        block_size=4,
        num_gpu_blocks=100,
        async_scheduling=False,
        blocks_per_chunk=2,
        kv_cache_groups=groups,
        retention_interval=0,
    )
    prepare_store = runner.manager.prepare_store
    prepare_store.side_effect = lambda keys, *_, **__: generate_store_output([])
    runner.new_request(token_ids=[0] * 17)
    runner.run(decoded_tokens=[EOS_TOKEN_ID])

    # A GPU hit of 16 leaves the window's block 0 null, and a hit of 8 reads it.
    prepare_store.side_effect = lambda keys, *_, **__: generate_store_output(keys)
    runner.new_request(token_ids=[0] * 17)
    runner.run(decoded_tokens=[EOS_TOKEN_ID], expected_stored=((0, 0), (0, 1), 2, 3))
