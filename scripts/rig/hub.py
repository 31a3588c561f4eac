"""A private model cache that holds the configs upstream's unit tests ask for.

Those tests load no weights. Each config gives the architecture and the few
sizes that a scheduler reads; ``transformers`` supplies the rest.
"""

import functools
import json
from pathlib import Path
from typing import Any

from kvpatch.files import cached

Json = dict[str, Any]

_REVISION = "0" * 40


def _config(architecture: str, model_type: str, context: int, **fields: Any) -> Json:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "max_position_embeddings": context,
        "dtype": "float16",
        **fields,
    }


def _multimodal(context: int, image_tokens: int) -> Json:
    """BLIP-2 with another model's sizes: vLLM imports it without torchvision."""
    return {
        "architectures": ["Blip2ForConditionalGeneration"],
        "model_type": "blip-2",
        "image_token_index": 1,
        "num_query_tokens": image_tokens,
        "text_config": _config("OPTForCausalLM", "opt", context),
    }


_OPT = _config("OPTForCausalLM", "opt", 2048)
_LLAMA = _config("LlamaForCausalLM", "llama", 131072)

CONFIGS: dict[str, Json] = {
    "distilbert/distilgpt2": _config("GPT2LMHeadModel", "gpt2", 1024),
    "facebook/opt-125m": _OPT,
    "facebook/opt-350m": _OPT,
    "meta-llama/Llama-3.2-1B-Instruct": _LLAMA,
    "Qwen/Qwen1.5-7B": _config("Qwen2ForCausalLM", "qwen2", 32768),
    "Qwen/Qwen3-0.6B": _config(
        "Qwen3ForCausalLM",
        "qwen3",
        40960,
        hidden_size=1024,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
    ),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": _config(
        "Qwen3NextForCausalLM", "qwen3_next", 262144
    ),
    "llava-hf/llava-1.5-7b-hf": _multimodal(4096, image_tokens=576),
    "Qwen/Qwen2.5-VL-3B-Instruct": _multimodal(128000, image_tokens=16384),
}


_VOCABULARY = {"<unk>": 0, "<image>": 1}
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
# A scheduler sizes a multimodal model's encoder budget from its processor.
_PROCESSOR = {
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": True, **_FLAGS}
            for token, index in _VOCABULARY.items()
        ],
        "model": {"type": "WordLevel", "vocab": _VOCABULARY, "unk_token": "<unk>"},
    },
    "tokenizer_config.json": {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<unk>",
    },
    "preprocessor_config.json": {"image_processor_type": "BlipImageProcessor"},
    "processor_config.json": {"processor_class": "Blip2Processor"},
}


@functools.cache
def home() -> Path:
    """An ``HF_HOME`` that holds the configs, written on first use."""
    return cached("hub", "home", [CONFIGS, _PROCESSOR], _write)


def _write(home: Path) -> None:
    for name, config in CONFIGS.items():
        model = home / "hub" / f"models--{name.replace('/', '--')}"
        for folder in ("refs", f"snapshots/{_REVISION}"):
            (model / folder).mkdir(parents=True)
        (model / "refs/main").write_text(_REVISION)
        processor = _PROCESSOR if config["model_type"] == "blip-2" else {}
        for file, content in {"config.json": config, **processor}.items():
            (model / "snapshots" / _REVISION / file).write_text(json.dumps(content))
