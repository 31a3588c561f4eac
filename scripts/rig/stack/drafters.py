"""Tiny drafters with random weights, each as a `speculative_config`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from kvpatch.files import cached
from rig import models

_Shapes = dict[str, tuple[int, ...]]

_HIDDEN: int = models.MODELS["nemotronh"]["hidden_size"]
_HEAD: int = models.MODELS["nemotronh"]["head_dim"]
_MLP: int = models.MODELS["nemotronh"]["intermediate_size"]
_KV_HEADS: int = models.MODELS["nemotronh"]["num_key_value_heads"]

_COMMON = {
    "num_speculative_tokens": 3,
    # A random drafter is right once in 512 tries. This has vLLM accept drafts by
    # lot instead, in a way that a request's seed and position decide.
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [0.75, 0.5, 0.25],
}


def dflash(kv_heads: int = _KV_HEADS) -> dict[str, Any]:
    """Return a DFlash drafter of two sliding-window layers.

    With twice the target's KV heads, its blocks hold half as many tokens.
    """
    config = {
        **models._layers("sliding_attention", "sliding_attention"),
        "model_type": "qwen3",
        "architectures": ["DFlashDraftModel"],
        "num_key_value_heads": kv_heads,
        "sliding_window": models.WINDOW,
        "use_sliding_window": True,
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": [1, 2]},
    }
    layer = _decoder_layer(kv_heads=kv_heads)
    layer |= {"self_attn.q_norm": (_HEAD,), "self_attn.k_norm": (_HEAD,)}
    shapes = _within("layers.0", layer) | _within("layers.1", layer)
    shapes |= {"fc": (_HIDDEN, 2 * _HIDDEN), "hidden_norm": (_HIDDEN,)}
    return _drafter("dflash", config, shapes)


def eagle3() -> dict[str, Any]:
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": models.VOCABULARY,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
    }
    # It attends to a token's embedding and the target's hidden state, side by side.
    layer = _decoder_layer(inputs=2 * _HIDDEN) | {"hidden_norm": (_HIDDEN,)}
    shapes = _within("midlayer", layer) | {"fc": (_HIDDEN, 3 * _HIDDEN)}
    return _drafter("eagle3", config, shapes)


def mtp() -> dict[str, Any]:
    """Its weights are in the target, which `with_mtp_layer` makes."""
    return {"method": "mtp", **_COMMON}


def with_mtp_layer(nemotronh: Path) -> Path:
    config = json.loads((nemotronh / "config.json").read_text()) | {
        "num_nextn_predict_layers": 1,
        "mtp_hybrid_override_pattern": "*",
        "mtp_layers_block_type": ["attention"],
    }
    norms = dict.fromkeys(("enorm", "hnorm", "norm", "final_layernorm"), (_HIDDEN,))
    layer = _attention("mixer") | norms | {"eh_proj": (_HIDDEN, 2 * _HIDDEN)}
    shapes = _within("mtp.layers.0", layer)
    write = partial(_write, config, shapes, nemotronh)
    return cached("models", "mtp", [nemotronh.name, config, shapes], write)


def _drafter(method: str, config: dict[str, Any], shapes: _Shapes) -> dict[str, Any]:
    config = {**models._SHARED, "hidden_act": "silu", "dtype": "float32", **config}
    shapes = shapes | {"norm": (_HIDDEN,)}
    write = partial(_write, config, shapes, None)
    folder = cached("models", method, [config, shapes], write)
    return {"method": method, "model": str(folder), **_COMMON}


def _within(module: str, shapes: _Shapes) -> _Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _attention(
    module: str, inputs: int = _HIDDEN, kv_heads: int = _KV_HEADS
) -> _Shapes:
    return {
        f"{module}.q_proj": (_HIDDEN, inputs),
        f"{module}.k_proj": (kv_heads * _HEAD, inputs),
        f"{module}.v_proj": (kv_heads * _HEAD, inputs),
        f"{module}.o_proj": (_HIDDEN, _HIDDEN),
    }


def _decoder_layer(inputs: int = _HIDDEN, kv_heads: int = _KV_HEADS) -> _Shapes:
    return _attention("self_attn", inputs, kv_heads) | {
        "mlp.gate_proj": (_MLP, _HIDDEN),
        "mlp.up_proj": (_MLP, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _MLP),
        "input_layernorm": (_HIDDEN,),
        "post_attention_layernorm": (_HIDDEN,),
    }


def _write(
    config: dict[str, Any], shapes: _Shapes, base: Path | None, folder: Path
) -> None:
    """Write the weights of `base`, and one for each of `shapes`. Vectors are norms."""
    import torch
    from safetensors.torch import load_file, save_file

    torch.manual_seed(1)
    scale = config["initializer_range"]
    weights = load_file(base / "model.safetensors") if base else {}
    for name, shape in shapes.items():
        weight = torch.randn(shape) * scale if shape[1:] else torch.ones(shape)
        weights[f"{name}.weight"] = weight
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
