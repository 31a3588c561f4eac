"""Any set of layers gets a valid plan, or a refusal that names a layer."""

import dataclasses
import enum
import random
import re

import planning
import pytest
import torch
from planning_rule import check_plan
from vllm.v1 import kv_cache_interface

from kvpatch.sim.capabilities import planner
from kvpatch.sim.layers import compression_field, layer, spec_class, spec_of
from kvpatch.sim.layers import kinds as layer_kinds

SEEDS = 100
FORMATS = [(1, 64), (2, 64), (3, 64), (1, 128), (2, 96), (1, 576)]
# Fields that only work with certain values. None leaves a field at its default.
VALUES = {
    "alignment": [None, 512, 576],
    "block_stride_alignment": [None, None, 512, 656],
    "head_size_v": [None],
    "indexes_kv_by_block_stride": [True, True, False],
    "model_version": [None, "deepseek_v4"],
    "num_head_slots": [None, None, 2],
    "state_alignment": [None, 256],
    "state_content_bytes": [None, None, 584],
    compression_field(): [None, None, 4, 32],
}
# The layer's kind, the engine's config and `draw_layer` decide these.
NOT_DRAWN = {
    "attention_chunk_size",
    "component_specs",
    "dcp_sharded",
    "extra_retained_tokens",
    "mamba_cache_mode",
    "mamba_type",
    "num_heads",
    "page_size_padded",
    "sliding_window",
}


def values_for(field):
    """Values of the field's type, so that a new field is drawn unasked."""
    if field.name in VALUES:
        return VALUES[field.name]
    name = field.type.split(" |")[0]
    named = getattr(kv_cache_interface, name, None)
    if isinstance(named, enum.EnumMeta):
        return [None, *list(named)[:3]]
    return {"bool": [None, True], "int": [None, 2], "str": [None, "a", "b"]}[name]


def draw_fields(rng, kind):
    fields = {}
    for field in dataclasses.fields(spec_class(kind)):
        if field.default is dataclasses.MISSING or field.name in NOT_DRAWN:
            continue
        if field.name == compression_field() and "mla" not in kind:
            continue
        if kind == "hidden" and field.name in VALUES:
            continue
        if (value := rng.choice(values_for(field))) is not None:
            fields[field.name] = value
    return fields


def draw_layer(rng, kind, block, window, dcp):
    fields = draw_fields(rng, kind)
    fields["block_size"] = rng.choice([block] * 6 + [16, 32, 72])
    if kind == "mamba":
        fields["shapes"] = ((rng.choice([1024, 4096, 6000, 65536]),),)
        fields["dtypes"] = (torch.float32,)
    else:
        fields["num_kv_heads"], fields["head_size"] = rng.choice(FORMATS)
        fields["dtype"] = rng.choice([torch.bfloat16, torch.uint8])
    if kind == "hidden":
        fields["head_size"] *= rng.choice([1, 64])
    draft = kind == "dflash" or rng.random() < 0.2
    if hasattr(spec_class(kind), "dcp_sharded") and kind != "mamba":
        fields["dcp_sharded"] = kind != "ring" and not (draft and dcp > 1)
    one = layer(kind, window, draft, **fields)
    if "mla" not in kind and kind != "hidden" and rng.random() < 0.2:
        page = spec_of(one).page_size_bytes
        fields["page_size_padded"] = max(1 << (page - 1).bit_length(), 256)
        one = layer(kind, window, draft, **fields)
    return one


def draw_model(rng, kinds, dcp):
    """A few kinds of layer, a few of each, interleaved."""
    block = rng.choice([32, 64, 256])
    drawn = [*kinds, *rng.choices(layer_kinds(), k=rng.choice([0, 0, 1, 2]))]
    if dcp > 1:  # Sharding is for full attention; a window is refused.
        drawn = [kind for kind in drawn if kind not in ("chunked", "rswa")]
    layers = []
    for kind in drawn:
        one = draw_layer(rng, kind, block, rng.choice([128, 128, 512]), dcp)
        layers += [(kind, one)] * rng.choice([1, 1, 2, 3, 7])
    rng.shuffle(layers)
    return {f"{kind}.{i}": one for i, (kind, one) in enumerate(layers)}


def plan_or_refuse(seed, kinds, options):
    """Return whether the model that `seed` draws got a plan."""
    rng = random.Random(f"{seed} {kinds} {options}")
    layers = draw_model(rng, kinds, options.get("dcp", 1))
    items = list(layers.items())
    cut = rng.choice([0, 0, rng.randrange(len(items))])
    stages = [dict(part) for part in (items[:cut], items[cut:]) if part]
    config = planning.config(num_gpu_blocks_override=1024, **options)
    config.model_config.max_model_len = 80
    try:
        planner().get_kv_cache_groups(config, layers)
        plan = planning.plan(config, stages)
    except (ValueError, NotImplementedError) as refusal:
        named = set(re.findall(r"\w+\.\d+", str(refusal))) & set(layers)
        # A plan whose hits would split a compressed state is refused by its sizes.
        assert named or "per-state compression" in str(refusal), refusal
        assert layers == dict(items), "a refusal changed the input"
        return False
    check_plan(stages, plan)
    assert plan.serve(70) == 0
    assert plan.serve(70) < 70
    return True


PATHS = {
    "one kind": (["mla", "mla"], {}),
    "unified pages": (["full", "swa"], {}),
    "chunked": (["full", "chunked"], {}),
    "mamba": (["full", "mamba"], {}),
    "mla with a drafter": (["mla", "swa"], {}),
    "hidden states": (["full", "swa", "hidden"], {}),
    "hidden states with mamba": (["full", "mamba", "hidden"], {}),
    "packed mla": (["mla", "swa_mla", "swa_mla"], {"packed": True}),
    "packed windows": (["full", "swa", "swa"], {"packed": True}),
    "packed hidden states": (["mla", "swa_mla", "hidden"], {"packed": True}),
    "promoted": (["full", "swa", "chunked"], {"hybrid": False}),
    "promoted mla": (["mla", "swa_mla"], {"hybrid": False}),
    "dcp": (["mla", "mamba"], {"dcp": 2, "packed": True}),
    "dcp promoted": (["full", "swa"], {"dcp": 2, "hybrid": False}),
    "hidden states alone": (["hidden", "hidden"], {}),
}


@pytest.mark.parametrize("path", PATHS)
def test_a_valid_plan_or_a_refusal_by_name(path):
    planned = 0
    for seed in range(SEEDS):
        try:
            planned += plan_or_refuse(seed, *PATHS[path])
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
    assert planned > SEEDS // 5, "refusing everything also obeys the rule"
