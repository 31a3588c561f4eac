# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Without chunked prefill, Mamba's stops leave some prompts whole."""

import pytest
import torch

from vllm.multimodal.inputs import PlaceholderRange
from vllm.pooling_params import PoolingParams
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import MambaSpec

from .utils import create_requests, create_scheduler

pytestmark = pytest.mark.cpu_test


@pytest.mark.parametrize("kind", ["image", "pooling"])
def test_prompt_that_cannot_be_chunked_is_not_split(kind):
    spec = MambaSpec(block_size=16, shapes=((1, 1),), dtypes=(torch.float32,))
    scheduler = create_scheduler(
        model="llava-hf/llava-1.5-7b-hf",
        max_num_batched_tokens=2048,
        enable_prefix_caching=True,
        enable_chunked_prefill=False,
        mamba_layer_config=MambaManager.layer_config(spec, enable_prefix_caching=True),
    )
    images = [[PlaceholderRange(offset=4, length=8)]] if kind == "image" else None
    (request,) = create_requests(1, 40, mm_positions=images)
    if kind == "pooling":
        request.pooling_params = PoolingParams(task="token_embed")
        request.prefix_cache_hit_limit = 0
    scheduler.add_request(request)

    assert scheduler.schedule().num_scheduled_tokens == {"0": 40}
