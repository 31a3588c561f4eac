"""`kvpatch.probes.config`: a VllmConfig that needs no model and no device."""

from typing import Any

from kvpatch.sim import Layout, config, traits

MAX_MODEL_LEN = 1 << 15


def make_config(**derived: Any) -> Any:
    """Return a fresh config. `derived` sets what vLLM would work out from a model."""
    retention = traits.default_retention
    plain = config.make_config(
        Layout((), retention=retention, max_model_len=MAX_MODEL_LEN, max_num_seqs=8)
    )
    plain.__class__ = type("VllmConfig", (type(plain),), derived)
    return config.changed(plain, **derived)
