# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""--align-block-size-to-retention, from the command line to the groups."""

import pytest
from transformers import Lfm2Config

from tests.v1.core.utils import new_kv_cache_layer, new_sliding_window_layer
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.interface import Platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups

pytestmark = pytest.mark.cpu_test


@pytest.fixture
def align(tmp_path):
    """Align a model whose convolution state is as large as 816 tokens of KV."""
    Lfm2Config(
        architectures=["Lfm2ForCausalLM"],
        layer_types=["conv", "full_attention"],
        num_hidden_layers=2,
        hidden_size=64,
        num_attention_heads=1,
        num_key_value_heads=1,
        conv_dim=64,
        conv_L_cache=2 * 816 + 1,
    ).save_pretrained(tmp_path)

    def _align(budget, *flags):
        argv = ["--model", str(tmp_path), "--align-block-size-to-retention", *flags]
        argv += ["--max-num-batched-tokens", str(budget)]
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        config = EngineArgs.from_cli_args(
            parser.parse_args(argv)
        ).create_engine_config()
        Platform._align_hybrid_block_size(config, AttentionBackend)  # type: ignore[type-abstract]
        return config

    return _align


@pytest.mark.parametrize(
    "budget,flags,block_size",
    [
        (4096, [], 1024),
        (2304, [], 1152),
        (4096, ["--block-size", "2048"], 2048),
    ],
)
def test_block_size_divides_the_budget(align, budget, flags, block_size):
    cache_config = align(budget, *flags).cache_config

    assert cache_config.block_size == cache_config.mamba_block_size == block_size


@pytest.mark.parametrize(
    "budget,flags,advice",
    [
        (4100, [], "nearest value that works is 4096"),
        (4096, ["--block-size", "896"], "nearest value that works is 4480"),
        (4096, ["--block-size", "512"], "does not hold the Mamba state"),
    ],
)
def test_refusal_says_what_works(align, budget, flags, advice):
    with pytest.raises(ValueError, match=advice):
        align(budget, *flags)


def test_alignment_is_checked_again_after_grouping(align):
    """A drafter with half the KV per token gets blocks twice as long."""
    config = align(1024, "--block-size", "1024")
    config.cache_config.kv_cache_layout = "LBNHC"
    layers = {
        "target": new_kv_cache_layer(block_size=1024, num_kv_heads=2),
        "draft": new_sliding_window_layer(block_size=1024, num_kv_heads=1),
    }

    with pytest.raises(ValueError, match="2048: 'draft'.* is 2048"):
        get_global_kv_cache_groups(config, [layers])
