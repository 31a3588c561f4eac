"""A VllmConfig that needs no model and no device."""

import copy
import functools
from typing import Any
from unittest import mock

MAX_MODEL_LEN = 1 << 15


class _NoModel:
    """Stands in for ModelConfig: a plain decoder, with every special trait off."""

    max_model_len = original_max_model_len = MAX_MODEL_LEN
    runner_type = "generate"
    skip_tokenizer_init = True

    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


@functools.cache
def _defaults() -> Any:
    from vllm.config import DeviceConfig, VllmConfig

    # Its checks are of the model, the device and the kernels. Probes use none.
    with mock.patch.object(VllmConfig, "__post_init__", lambda self: None):
        return VllmConfig(device_config=DeviceConfig("cpu"))


def make_config(**derived: Any) -> Any:
    """Return a fresh config. `derived` sets what vLLM would work out from a model."""
    config = copy.copy(_defaults())
    for part in ("cache_config", "scheduler_config", "parallel_config"):
        setattr(config, part, copy.copy(getattr(config, part)))
    config.model_config = _NoModel()
    vars(config.cache_config).update(
        enable_prefix_caching=True, mamba_cache_mode="align"
    )
    vars(config.scheduler_config).update(
        max_num_batched_tokens=8192, max_num_seqs=8, async_scheduling=False
    )
    derived = {"use_v2_model_runner": False, **derived}
    config.__class__ = type("VllmConfig", (type(config),), derived)
    vars(config).update(derived)
    return config
