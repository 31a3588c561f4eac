"""Apply, verify and maintain the KV-cache patch series for vLLM."""

import sys

from kvpatch.moved import MovedModules

__version__ = "0.3.0"

sys.meta_path.append(MovedModules())
