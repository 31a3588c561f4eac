# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""With two KV cache dtypes, the plan does not depend on the order of the layers."""

import random
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import pytest
import torch

from vllm.config import CacheConfig
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import Platform
from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.attention.backends.turboquant_attn import TurboQuantAttentionBackend
from vllm.v1.core.kv_cache_planning import unify_kv_cache_spec_page_size

pytestmark = pytest.mark.cpu_test


def _layer(name: str, cache_dtype: str, heads: tuple[int, int]) -> Attention:
    """Window layers are skipped from quantization."""
    layer = Attention.__new__(Attention)
    is_window = name.startswith("swa")
    is_turboquant = cache_dtype.startswith("turboquant") and not is_window
    layer.__dict__ = dict(
        layer_name=name,
        attn_type=AttentionType.DECODER,
        attn_backend=(
            TurboQuantAttentionBackend if is_turboquant else TritonAttentionBackend
        ),
        kv_cache_dtype="auto" if is_window else cache_dtype,
        kv_cache_torch_dtype=(
            torch.bfloat16 if is_window else STR_DTYPE_TO_TORCH_DTYPE[cache_dtype]
        ),
        sliding_window=1024 if is_window else None,
        num_kv_heads=heads[0],
        head_size=heads[1],
        head_size_v=heads[1],
        is_draft_layer=False,
    )
    return layer


def _fill_of_pages(names: list[str], cache_dtype: str, heads: tuple[int, int]):
    """Each layer's block size, and the share of its page that holds KV."""
    layers = {name: _layer(name, cache_dtype, heads) for name in names}
    config = SimpleNamespace(
        cache_config=CacheConfig(
            cache_dtype=cache_dtype, kv_cache_dtype_skip_layers=["sliding_window"]
        ),
        model_config=SimpleNamespace(
            dtype=torch.bfloat16,
            is_hybrid=False,
            get_num_kv_heads=lambda _: heads[0],
            get_head_size=lambda: heads[1],
        ),
        compilation_config=SimpleNamespace(static_forward_context=layers),
        parallel_config=None,
        speculative_config=None,
    )
    Platform.update_block_size_for_backend(config)
    planned = {}
    for name, layer in layers.items():
        own = layer.get_kv_cache_config(config)
        assert own is not None
        spec = layer.attn_backend.customize_spec(own.spec)
        planned[name] = replace(own, spec=spec)
    unified = unify_kv_cache_spec_page_size(planned)
    specs: dict[str, Any] = {name: layer.spec for name, layer in unified.items()}
    return {
        name: (spec.block_size, spec.unpadded_page_size_bytes / spec.page_size_bytes)
        for name, spec in specs.items()
    }


@pytest.mark.parametrize("heads", [(8, 128), (2, 256), (4, 64)])
@pytest.mark.parametrize(
    "cache_dtype",
    ["turboquant_4bit_nc", "turboquant_k8v4", "fp8", "int8_per_token_head"],
)
def test_pages_are_as_full_in_any_order_of_layers(cache_dtype, heads):
    names = ["full.0", "full.1", "swa.0", "swa.1", "swa.2"]
    expected = _fill_of_pages(names, cache_dtype, heads)
    for seed in range(8):
        random.Random(seed).shuffle(names)
        assert _fill_of_pages(names, cache_dtype, heads) == expected


def test_skipped_windows_that_come_first_fill_their_pages():
    fill = _fill_of_pages(["swa.0", "full.0"], "turboquant_4bit_nc", (8, 128))

    assert min(share for _, share in fill.values()) >= 0.95
