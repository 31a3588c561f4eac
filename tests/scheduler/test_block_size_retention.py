"""--align-block-size-to-retention, from the platform to the pool's capacity."""

import dataclasses
import logging
import re

import planning
import pytest
import torch
from vllm.platforms.interface import Platform
from vllm.utils.torch_utils import nvfp4_kv_cache_full_dim
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.kv_cache_interface import get_kv_quant_mode

from kvpatch.sim import traits
from kvpatch.sim.layers import layer, spec_of
from kvpatch.sim.startup import retention

# K and V of one head of 64.
BYTES_PER_TOKEN = {"auto": 256, "fp8": 128, "nvfp4": 72}
MEMORY = 1 << 28
MAX_MODEL_LEN = 32768
SETTING = "interval" if traits.mamba_intervals else "batch"


class Backend(AttentionBackend):
    """Kernel blocks of 16, and NVFP4 rows of FlashInfer's size."""

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def customize_spec(cls, spec):
        if not spec.kv_quant_mode.is_nvfp4:
            return spec
        row = 2 * nvfp4_kv_cache_full_dim(spec.head_size)
        return dataclasses.replace(spec, state_content_bytes=row)


def aligned(state=816, dtype="auto", option=True, block=None, **options):
    """The config after alignment, for a state of `state` tokens' worth of KV."""
    if block:
        options |= {"block_size": block, "user_specified_block_size": True}
    config = planning.config(
        state_bytes=state * BYTES_PER_TOKEN[dtype],
        cache_dtype=dtype,
        align_block_size_to_retention=option,
        **{"mamba_cache_mode": "align", **options},
    )
    with retention(config):
        Platform._align_hybrid_block_size(config, Backend)
    return config


def fitted_to(tokens, **options):
    """Aligned to the retention interval, or to the batch where Mamba takes none."""
    return aligned(**{SETTING: tokens}, **options)


def plan(config, drafter=False):
    """Plan one attention and one Mamba layer, and a drafter with half the KV."""
    cache = config.cache_config
    fields = {
        "block_size": cache.block_size,
        "num_kv_heads": 1,
        "head_size": 64,
        "dtype": torch.bfloat16 if cache.cache_dtype == "auto" else torch.uint8,
        "kv_quant_mode": get_kv_quant_mode(cache.cache_dtype),
    }
    spec = Backend.customize_spec(spec_of(layer("full", **fields)))
    layers = {
        "attention": layer(
            "full", state_content_bytes=spec.state_content_bytes, **fields
        ),
        "mamba": layer(
            "mamba",
            block_size=cache.mamba_block_size,
            shapes=((config.model_config.hf_config.conv_L_cache - 1, 64),),
            dtypes=(torch.bfloat16,),
            page_size_padded=cache.mamba_page_size_padded,
        ),
    }
    if drafter:
        layers["draft"] = layer("full", **fields | {"head_size": 32})
    return planning.plan(config, [layers], MEMORY)


def advised(refusal):
    return int(re.search(r"nearest value .*? is (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize("dtype", BYTES_PER_TOKEN)
@pytest.mark.parametrize(
    "dcp, state, page",
    [(1, 816, 1024), (2, 816, 1024), (4, 816, 1024), (8, 496, 512), (1, 3584, 4096)],
)
def test_page_scheduler_block_and_capacity(dtype, dcp, state, page):
    config = fitted_to(4096, state=state, dtype=dtype, dcp=dcp)
    page_bytes = page * BYTES_PER_TOKEN[dtype]
    assert config.cache_config.block_size == page
    assert config.cache_config.mamba_page_size_padded == page_bytes

    result = plan(config)
    assert result.scheduler_block == page * dcp
    # A request holds its attention pages and two Mamba states.
    requests = (MEMORY // page_bytes) / (MAX_MODEL_LEN // (page * dcp) + 2)
    assert result.capacity == int(requests * MAX_MODEL_LEN)


@pytest.mark.parametrize("interval", [0, None])
def test_without_an_interval_the_page_divides_the_batch(interval):
    config = aligned(interval=interval, batch=4608, dcp=2)
    assert config.cache_config.block_size == 1152
    with pytest.raises(ValueError, match=r"max_num_batched_tokens \(512\).* is 816"):
        aligned(interval=interval, batch=512)


def works(interval, dcp):
    return [page for page in range(816, 9000, 16) if interval % (page * dcp) == 0]


@pytest.mark.parametrize("dcp", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("interval", [1, 816, 4080, 4096, 4098, 4150, 6144, 8192])
def test_the_smallest_page_or_the_nearest_interval(interval, dcp):
    if pages := works(interval, dcp):
        assert fitted_to(interval, dcp=dcp).cache_config.block_size == pages[0]
        return
    with pytest.raises(ValueError) as refusal:
        fitted_to(interval, dcp=dcp)
    nearest = advised(refusal)
    gap = abs(nearest - interval)
    closer = range(max(interval - gap + 1, 1), interval + gap)
    assert not any(works(other, dcp) for other in closer if other % 16 == 0)
    assert nearest % plan(fitted_to(nearest, dcp=dcp)).scheduler_block == 0


def test_an_explicit_block_size_wins():
    assert fitted_to(4096, block=2048).cache_config.block_size == 2048


@pytest.mark.parametrize(
    "block, dcp, cause",
    [
        (512, 1, "does not hold the Mamba state"),
        (896, 1, "nearest value that works is 4480"),
        (2048, 4, "nearest value that works is 8192"),
    ],
)
def test_an_explicit_block_size_is_validated(block, dcp, cause):
    with pytest.raises(ValueError, match=cause):
        fitted_to(4096, block=block, dcp=dcp)


def test_the_page_and_its_padding_are_logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with caplog.at_level(logging.INFO, "vllm"):
        fitted_to(4096)
    assert re.search(r"Block size 1024 .* 816, .* 25\.49%", caplog.text)


@pytest.mark.parametrize("setting", sorted({SETTING, "batch"}))
def test_a_drafter_that_doubles_the_scheduler_block_is_caught(setting):
    with pytest.raises(ValueError, match=r"\(8192\) after grouping.*draft") as refusal:
        plan(aligned(dcp=4, **{setting: 4096}), drafter=True)
    config = aligned(dcp=4, **{setting: advised(refusal)})
    assert plan(config, drafter=True).scheduler_block == 8192


def test_without_the_option_the_page_stays():
    assert plan(aligned(option=False)).scheduler_block == 816


@pytest.mark.skipif(not traits.mamba_intervals, reason="Mamba takes no interval")
def test_without_the_option_a_refused_interval_comes_with_advice():
    config = aligned(option=False, interval=4096)
    with pytest.raises(ValueError, match="--align-block-size-to-retention") as refusal:
        plan(config)
    assert advised(refusal) == 4080
    assert plan(aligned(option=False, interval=4080)).scheduler_block == 816


@pytest.mark.parametrize("option, page", [(False, 816), (True, 1024)])
def test_the_interval_is_no_obstacle_when_nothing_is_cached(option, page):
    config = aligned(
        option=option,
        interval=4096,
        enable_prefix_caching=False,
        mamba_cache_mode="none",
        mamba_block_size=MAX_MODEL_LEN,
    )
    assert config.cache_config.block_size == page
    assert plan(config).serve(2000) == 0
