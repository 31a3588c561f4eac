"""Imports the libraries under vLLM once, for forked processes to share.

They are four fifths of the cost of importing vLLM, and the same for every tree.
"""

import atexit
import contextlib
import gc
import importlib
import os
from unittest import mock

from rig import environment

_LIBRARIES = (
    "torch",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch._inductor.pattern_matcher",
    "torch.distributed.tensor",
    "transformers.modeling_utils",
    "transformers.processing_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.processing_auto",
    "transformers.models.auto.tokenization_auto",
    "aiohttp",
    "anthropic",
    "compressed_tensors",
    "fastapi",
    "mistral_common.tokens.tokenizers.mistral",
    "openai",
    "openai.types.chat",
    "openai.types.responses",
    "openai_harmony",
    "xgrammar",
    "pytest",
)


def libraries() -> None:
    """Import them. vLLM itself stays out, so that each fork can choose its tree."""
    # Some of them read the offline and thread settings as they load, and Triton
    # decides then whether its own library can be interpreted.
    with mock.patch.dict(os.environ, environment.variables(None), TRITON_INTERPRET="1"):
        for name in _LIBRARIES:
            with contextlib.suppress(ImportError):  # A miss costs only time.
                importlib.import_module(name)
    # Forks then neither scan nor copy these objects.
    gc.freeze()
    atexit.register(gc.unfreeze)
