"""A private model cache that holds the configs upstream's unit tests ask for.

Those tests load no weights. Each config gives the architecture and the few
sizes that a scheduler reads; ``transformers`` supplies the rest.
"""

import functools
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from rig.paths import cache_dir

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


_OPT = _config("OPTForCausalLM", "opt", 2048)
_LLAMA = _config("LlamaForCausalLM", "llama", 131072)

CONFIGS: dict[str, Json] = {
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
}


def _files() -> dict[str, Json]:
    return {
        f"models--{name.replace('/', '--')}/snapshots/{_REVISION}/config.json": config
        for name, config in CONFIGS.items()
    }


@functools.cache
def home() -> Path:
    """An ``HF_HOME`` that holds the configs, written on first use."""
    files = _files()
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:12]
    target = cache_dir() / "hub" / digest
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, "home")
        for name, content in files.items():
            path = draft / "hub" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(content))
            (path.parents[2] / "refs").mkdir(exist_ok=True)
            (path.parents[2] / "refs" / "main").write_text(_REVISION)
        try:
            draft.rename(target)
        except OSError:
            if not target.exists():  # Otherwise another run wrote it first.
                raise
    return target
