"""vLLM's real planner and scheduler, on any release, with no model or device.

These modules run in the target's interpreter, so they use only vLLM and the
standard library. They import vLLM late: a `Layout` can be made without it.
"""

from kvpatch.sim.capabilities import as_built, traits
from kvpatch.sim.layout import Group, Layout, hybrid
from kvpatch.sim.simulator import NullWorker, Simulator, Stalled, Worker, step_result
from kvpatch.sim.startup import min_blocks

__all__ = [
    "Group",
    "Layout",
    "NullWorker",
    "Simulator",
    "Stalled",
    "Worker",
    "as_built",
    "hybrid",
    "min_blocks",
    "step_result",
    "traits",
]
