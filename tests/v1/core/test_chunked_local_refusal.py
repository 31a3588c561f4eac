# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What chunked-local attention cannot run is refused at start-up."""

import pytest
import torch

from vllm.model_executor.layers.attention.chunked_local_attention import (
    create_chunked_local_attention_backend,
)
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.core.single_type_kv_cache_manager import ChunkedLocalAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec

from .utils import create_scheduler, get_kv_cache_configs

pytestmark = pytest.mark.cpu_test


def _spec(block_size):
    return AttentionSpec(
        block_size=block_size, num_kv_heads=1, head_size=64, dtype=torch.float32
    )


def test_dcp_is_refused_by_name():
    config = create_scheduler(enable_prefix_caching=True).vllm_config
    config.parallel_config.decode_context_parallel_size = 2
    layer = ChunkedLocalAttentionManager.layer_config(
        _spec(16), attention_chunk_size=256
    )

    with pytest.raises(ValueError, match="'local'.*chunked-local.*DCP"):
        get_kv_cache_configs(config, [{"local": layer}], [1 << 30])


def test_kernel_block_that_does_not_divide_the_chunk_is_refused_by_name():
    config = create_scheduler().vllm_config
    builder = create_chunked_local_attention_backend(
        CPUAttentionBackend, 256
    ).get_builder_cls()

    with pytest.raises(ValueError, match="'local'.*96 tokens.*chunk of 256"):
        builder(_spec(96), ["local"], config, torch.device("cpu"))
