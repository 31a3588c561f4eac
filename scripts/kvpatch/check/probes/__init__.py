"""Behavioural probes for `kvpatch check`: those of every module in this package.

They run in the target's interpreter, so they use only vLLM and the standard
library. kvpatch reads their names without vLLM, so they import it late.
"""

import importlib
import pkgutil

from kvpatch.check.probes.registry import PROBES

__all__ = ["PROBES"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
