"""Behavioural probes for `kvpatch check`.

They run in the target's interpreter, so they use only vLLM and the standard
library. kvpatch reads their names without vLLM, so they import it late.
"""

from kvpatch.probes import (
    connector_faults,
    features,
    hit_faults,
    offload_faults,
    planning_faults,
    step_faults,
)
from kvpatch.probes.registry import PROBES

__all__ = [
    "PROBES",
    "offload_faults",
    "connector_faults",
    "features",
    "hit_faults",
    "planning_faults",
    "step_faults",
]
