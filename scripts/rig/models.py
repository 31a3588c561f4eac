"""Tiny float32 models with random weights, and a tokenizer, for the CPU engine."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from kvpatch.files import cached

VOCABULARY = 512
WINDOW = 200

_SLIDING, _FULL, _CONV = "sliding_attention", "full_attention", "conv"

# The wide initial weights make a wrong KV entry move the logprobs by 0.01 or more.
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}


def _layers(*types: str) -> dict[str, Any]:
    return {"layer_types": list(types), "num_hidden_layers": len(types)}


# Name -> the fields of a transformers config.
MODELS: dict[str, dict[str, Any]] = {
    "gemma3": {
        **_SHARED,
        **_layers(_SLIDING, _FULL, _SLIDING, _FULL),
        "model_type": "gemma3_text",
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 32,
    },
    "lfm2": {
        **_SHARED,
        **_layers(_CONV, _FULL, _CONV, _FULL),
        "model_type": "lfm2",
        "conv_dim": 128,
        "block_dim": 128,
        "tie_word_embeddings": True,
    },
    "lfm3": {
        **_SHARED,
        **_layers(_CONV, _SLIDING, _FULL, _CONV, _SLIDING, _FULL),
        "model_type": "lfm3",
        "sliding_window": WINDOW,
    },
    "llama_swa": {
        **_SHARED,
        **_layers(_SLIDING, _FULL, _SLIDING, _FULL),
        "model_type": "llama",
        "sliding_window": WINDOW,
    },
    # Few heads, a small state and long chunks: few programs for Triton to interpret.
    "nemotronh": {
        **_SHARED,
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*M*",
        "mamba_num_heads": 2,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 1,
        "chunk_size": 128,
    },
    "nemotronh_swa": {
        **_SHARED,
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*-M*-",
        "sliding_window": WINDOW,
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "ssm_state_size": 64,
        "n_groups": 1,
        "chunk_size": 32,
    },
}

_SPECIAL_TOKENS = ("<pad>", "<start>", "<end>", "<system>", "<user>", "<assistant>")
SPECIAL_IDS = len(_SPECIAL_TOKENS)
"""They are the first of the vocabulary."""
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<{{ message.role }}>{{ message.content }}<end>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def build(name: str, **changes: Any) -> Path:
    """Return the folder of a model, with `changes` to its config; cached."""
    fields = {**MODELS[name], **changes}
    recipe = [fields, _SPECIAL_TOKENS, CHAT_TEMPLATE]
    return cached("models", name, recipe, partial(_write, fields))


def _write(fields: dict[str, Any], folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    config = AutoConfig.for_model(**fields)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(
        folder
    )
    write_tokenizer(folder)


def write_tokenizer(folder: Path) -> None:
    """Give each character a token, so that any reply encodes to the ids it came from.

    The characters are ASCII and then letters from U+0100 on. Others become `?`.
    """
    from tokenizers import Tokenizer, decoders, models

    characters = ["\n", *map(chr, range(32, 127)), *map(chr, range(256, 1024))]
    tokens = [*_SPECIAL_TOKENS, *characters][:VOCABULARY]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(_SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "bos_token": "<start>",
        "eos_token": "<end>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
