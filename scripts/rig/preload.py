"""Imports the libraries under vLLM once, for forked processes to share.

They are four fifths of the cost of importing vLLM, and the same for every tree.
"""

import atexit
import gc
import os
from unittest import mock

from kvpatch import side
from rig import environment

_LIBRARIES = (
    "torch._inductor.pattern_matcher",
    "torch.distributed.tensor",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.processing_auto",
    "transformers.models.auto.tokenization_auto",
    "aiohttp",
    "anthropic",
    "compressed_tensors",
    "mistral_common.tokens.tokenizers.mistral",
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
        side.preload(*_LIBRARIES)
    # Forks then neither scan nor copy these objects.
    gc.freeze()
    atexit.register(gc.unfreeze)
