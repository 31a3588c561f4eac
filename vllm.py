"""Lets a Python that starts in this folder import the vLLM that is installed.

Python would take vllm/ here, which is only for reading, before it asks the import
hook of an editable install. It takes this module first, which steps aside.
"""

import importlib
import sys
from pathlib import Path

here, search_path = Path(__file__).resolve().parent, sys.path[:]
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
del sys.modules[__name__]
try:
    importlib.import_module(__name__)
finally:
    sys.path[:0] = [entry for entry in search_path if entry not in sys.path]
