# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Inside an image, DeepSeek-V4's window is as wide as that image."""

from types import SimpleNamespace

import pytest
import torch
from transformers import DeepseekV4Config

from vllm.config import set_current_vllm_config
from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

from .utils import create_requests, create_scheduler, mock_kv, new_kv_cache_group

pytestmark = pytest.mark.cpu_test


@pytest.mark.parametrize(
    "num_vision_layers, offset, hit", [(0, 100, 448), (1, 100, 64), (1, 330, 448)]
)
def test_no_hit_ends_further_into_an_image_than_the_window(
    num_vision_layers, offset, hit
):
    config = create_scheduler().vllm_config
    with set_current_vllm_config(config):
        layer = DeepseekV4SWACache(512, 128, torch.bfloat16, "swa", config.cache_config)
    hf_config = DeepseekV4Config(
        vision_n_layers=num_vision_layers, vision_max_n_token=384
    )
    model = SimpleNamespace(model_config=SimpleNamespace(hf_config=hf_config))
    group = new_kv_cache_group(["swa"], layer.get_kv_cache_config(model))
    manager = KVCacheManager(KVCacheConfig(20, [], [group]), 1024, 64, 64)

    image = PlaceholderRange(offset=offset, length=480 - offset)
    (request,) = create_requests(1, 500, mm_positions=[[image]], block_size=64)
    manager.allocate_slots(request, 500)
    assert manager.get_computed_blocks(request)[1] == hit


@pytest.mark.parametrize("offset, hit", [(100, 0), (330, 448)])
def test_no_load_ends_there_either(offset, hit):
    spec = AttentionSpec(block_size=64, num_kv_heads=1, head_size=1, dtype=torch.half)
    scheduler = create_scheduler(
        model="llava-hf/llava-1.5-7b-hf",
        enable_prefix_caching=True,
        use_kv_connector=mock_kv(matched_tokens=448, is_async=False),
        block_size=64,
        kv_cache_layer_config=SlidingWindowManager.layer_config(
            spec, sliding_window=128, reads_whole_mm_items=True
        ),
    )
    image = PlaceholderRange(offset=offset, length=480 - offset)
    (request,) = create_requests(1, 500, mm_positions=[[image]], block_size=64)
    scheduler.add_request(request)
    (admitted,) = (r for _ in range(2) for r in scheduler.schedule().scheduled_new_reqs)
    assert admitted.num_computed_tokens == hit
