"""What kvpatch's interpreter hands to vLLM's. Paths are strings, which pickle alike."""

from dataclasses import dataclass, field

from kvpatch.advise.description import Description
from kvpatch.side import Overlay
from kvpatch.traffic.options import Options


@dataclass(frozen=True)
class Model:
    name: str | None
    """A folder or a name on the hub."""
    flags: list[str]
    """`vllm serve`'s."""
    device: str = "gpu"
    description: Description | None = None
    """Takes the place of the model's layers. The tokenizer is still the model's."""


@dataclass(frozen=True)
class Job:
    root: str
    """The folder that holds vllm/."""
    model: Model
    overlays: dict[bool, Overlay] = field(default_factory=dict)
    """By whether the side is the patched one."""
    memory: int | None = None
    tokens: int | None = None
    logged_tokens: int | None = None
    """The pool in the server's log, which counts if nothing else gives one."""
    logged_by_patched: bool = False
    """The trace is known to come from a patched server."""
    fresh_pool: bool = False
    units: list[int] | None = None
    trace: str | None = None
    trace_options: Options = Options()
    notes: tuple[str, ...] = ()
