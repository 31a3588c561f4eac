"""The layouts of real models get the plan that one would work out by hand."""

import dataclasses
from typing import get_args

import planning
import pytest
import torch
from planning_rule import check_plan
from vllm.config.cache import CacheConfig, CacheDType
from vllm.utils.torch_utils import nvfp4_kv_cache_full_dim
from vllm.v1.kv_cache_interface import KVQuantMode, get_kv_quant_mode

from kvpatch.sim.layers import compression_field, layer, spec_class, spec_of, specs_in

FP8 = {"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}
BF16 = {"dtype": torch.bfloat16}
# DeepSeek-V4's fp8_ds_mla rows.
DS_MLA = {
    **FP8,
    "num_kv_heads": 1,
    "head_size": 512,
    "state_content_bytes": 584,
    "cache_dtype_str": "fp8_ds_mla",
    "alignment": 576,
    "model_version": "deepseek_v4",
}


def attention(kind, block, precision, window=128, **fields):
    shape = {"block_size": block, "num_kv_heads": 8, "head_size": 64}
    return layer(kind, window, **shape | precision | fields)


def planned(layers, **options):
    """The checked plan, and the spec that each layer ends up with."""
    plan = planning.plan(planning.config(**options), [layers], memory=1 << 34)
    check_plan([layers], plan)
    groups = map(specs_in, plan.workers[0].kv_cache_groups)
    return plan, {name: spec for group in groups for name, spec in group.items()}


def test_gpt_oss_serves_with_layers_skipped_from_fp8():
    layers = {
        "0": attention("swa", 16, BF16, page_size_padded=32768),
        "1": attention("full", 32, BF16),
        "2": attention("swa", 32, FP8, page_size_padded=32768),
        "3": attention("full", 32, FP8),
    }
    plan, specs = planned(layers)
    assert {spec.page_size_bytes for spec in specs.values()} == {65536}
    assert [specs[name].block_size for name in layers] == [32, 32, 64, 64]
    assert [plan.serve(1000), plan.serve(1000)] == [0, 960]


@pytest.mark.parametrize("length", [100, 511, 512, 513, 1000])
def test_llama4_hits_with_a_layer_skipped_from_fp8(length):
    layers = {
        "0": attention("chunked", 32, BF16, window=512),
        "1": attention("chunked", 32, FP8, window=512),
        "2": attention("full", 32, FP8),
    }
    plan, _ = planned(layers)
    assert [plan.serve(length), plan.serve(length)] == [0, (length - 1) // 64 * 64]


def deepseek_v4():
    indexer = DS_MLA | {"head_size": 128, "state_content_bytes": 132}
    c4, c128 = {compression_field(): 4}, {compression_field(): 128}
    return {
        "swa.0": layer("swa_mla", block_size=64, **DS_MLA),
        "swa.1": layer("swa_mla", block_size=64, **DS_MLA),
        "c4": layer("mla", block_size=256, **DS_MLA, **c4),
        "c4.indexer": layer("mla", block_size=256, **indexer, **c4),
        "c128": layer("mla", block_size=256, **DS_MLA, **c128),
    }


@pytest.mark.parametrize("names", [["swa.0", "swa.1"], list(deepseek_v4())])
def test_mla_windowed_and_indexer_specs_reach_the_worker_unchanged(names):
    layers = {name: deepseek_v4()[name] for name in names}
    _, specs = planned(layers, packed=True)
    assert specs == {name: spec_of(layers[name]) for name in names}


def test_a_promoted_windowed_mla_layer_keeps_its_format():
    layers = deepseek_v4()
    plan, specs = planned(layers, hybrid=False, packed=True)
    assert len(plan.scheduler.kv_cache_groups) == 1
    assert {name: getattr(specs["swa.0"], name) for name in DS_MLA} == DS_MLA
    assert (specs["swa.0"].block_size, specs["swa.0"].page_size_bytes) == (256, 149760)


@pytest.mark.parametrize("kind", ["full", "swa"])
def test_deepseek_v4_serves_with_a_gqa_drafter(kind):
    names = {field.name for field in dataclasses.fields(spec_class(kind))}
    strided = dict.fromkeys(names & {"indexes_kv_by_block_stride"}, True)
    layers = deepseek_v4() | {"draft": attention(kind, 256, BF16, **strided)}
    plan, _ = planned(layers, packed=True)
    assert [plan.serve(1000), plan.serve(1000)] == [0, 768]


def test_a_full_layer_keeps_its_blocks_beside_reference_window_layers():
    layers = {
        "target": attention("rswa", 16, BF16),
        "draft": attention("full", 16, BF16),
    }
    plan, _ = planned(layers)
    names = [group.layer_names for group in plan.scheduler.kv_cache_groups]
    managers = plan.manager.coordinator.single_type_managers
    (manager,) = (m for m, ns in zip(managers, names, strict=True) if "draft" in ns)
    assert type(manager).__name__ == "FullAttentionManager"


def recipe_layers(recipe, window_block):
    """Full layers in NVFP4 and windows in FP8, as the recipe's layers report them."""
    cache = CacheConfig(cache_dtype=recipe)
    nvfp4 = {
        "dtype": torch.uint8,
        "kv_quant_mode": get_kv_quant_mode(cache.cache_dtype),
        "state_content_bytes": 2 * nvfp4_kv_cache_full_dim(64),
    }
    fp8 = FP8 | {"kv_quant_mode": get_kv_quant_mode(cache.sliding_window_cache_dtype)}
    full = attention("full", 64, nvfp4)
    padded = {"page_size_padded": spec_of(full).page_size_bytes}
    window = attention("swa", window_block, fp8, **padded)
    return {"swa.0": window, "full.0": full, "swa.1": window, "full.1": full}


def modes(specs):
    return {name: spec.kv_quant_mode for name, spec in specs.items()}


# The releases before the recipes have none of these tests.
RECIPES = [name for name in get_args(CacheDType) if name.endswith("_swa_fp8")]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("window_block", [16, 32])
class TestRecipes:
    def test_merged_specs_keep_each_kv_quant_mode(self, recipe, window_block):
        layers = recipe_layers(recipe, window_block)
        plan, specs = planned(layers)
        assert specs == {name: spec_of(one) for name, one in layers.items()}
        assert len(set(modes(specs).values())) == 2
        assert [plan.serve(1000), plan.serve(1000)] == [0, 960]

    def test_a_promoted_window_stays_fp8_in_a_page_that_holds_it(
        self, recipe, window_block
    ):
        layers = recipe_layers(recipe, window_block)
        plan, specs = planned(layers, hybrid=False)
        assert modes(specs) == modes({n: spec_of(one) for n, one in layers.items()})
        assert (specs["swa.0"].block_size, specs["swa.0"].page_size_bytes) == (
            64,
            65536,
        )
        assert [plan.serve(1000), plan.serve(1000)] == [0, 960]

    def test_pages_unify_with_a_bf16_drafter(self, recipe, window_block):
        layers = recipe_layers(recipe, window_block)
        layers["draft"] = attention("full", 64, BF16)
        plan, specs = planned(layers)
        assert modes(specs) == modes({n: spec_of(one) for n, one in layers.items()})
        assert {spec.page_size_bytes for spec in specs.values()} == {131072}
        assert specs["swa.0"].block_size == 128
        assert [plan.serve(1000), plan.serve(1000)] == [0, 896]
