"""Configs of full-size models, written from their published dimensions.

They hold only what decides the KV cache; transformers supplies the other fields.
"""

import json

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _model(architecture, model_type, layers, hidden, heads, kv_heads, **fields):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 131072,
        **fields,
    }


CONFIGS = {
    "gemma-3-27b": _model(
        *("Gemma3ForCausalLM", "gemma3_text", 62, 5376, 32, 16),
        head_dim=128,
        intermediate_size=21504,
        sliding_window=1024,
        layer_types=(([SLIDING] * 5 + [FULL]) * 11)[:62],
    ),
    "gpt-oss-20b": _model(
        *("GptOssForCausalLM", "gpt_oss", 24, 2880, 64, 8),
        head_dim=64,
        num_local_experts=32,
        sliding_window=128,
        layer_types=[SLIDING, FULL] * 12,
        quantization_config={"quant_method": "mxfp4"},
    ),
    "qwen3.5-27b": _model(
        *("Qwen3_5ForCausalLM", "qwen3_5_text", 64, 5120, 24, 4),
        head_dim=256,
        intermediate_size=17408,
        layer_types=([LINEAR] * 3 + [FULL]) * 16,
        linear_conv_kernel_dim=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=16,
        linear_num_value_heads=48,
        mamba_ssm_dtype="float32",
        mtp_num_hidden_layers=1,
    ),
    "nemotron-h-8b": _model(
        *("NemotronHForCausalLM", "nemotron_h", 52, 4096, 32, 8),
        head_dim=128,
        hybrid_override_pattern="M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
        mamba_num_heads=128,
        mamba_head_dim=64,
        ssm_state_size=128,
        n_groups=8,
    ),
    "lfm2-1.2b": _model(
        *("Lfm2ForCausalLM", "lfm2", 16, 2048, 32, 8),
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
        conv_dim=2048,
        block_dim=2048,
        conv_L_cache=3,
    ),
}


def write(name, parent):
    folder = parent / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folder
