"""What kvpatch's interpreter hands to vLLM's. Paths are strings, which pickle alike."""

from dataclasses import dataclass, field

from kvpatch.advise.description import Description
from kvpatch.traffic.options import Options

Overlay = dict[str, bytes]
"""Source files that stand in for the target's, by path from its root."""


@dataclass(frozen=True)
class Model:
    name: str | None
    """A folder or a name on the hub."""
    flags: list[str]
    """`vllm serve`'s."""
    device: str = "gpu"
    description: Description | None = None
    """Takes the place of the model's layers. The tokenizer is still the model's."""
    tokenizer: str | None = None
    """Where that is, unless the flags say so, if not with the config."""


@dataclass(frozen=True)
class Job:
    root: str
    """The folder that holds vllm/."""
    model: Model
    stock: Overlay = field(default_factory=dict)
    patched: Overlay = field(default_factory=dict)
    memory: int | None = None
    tokens: int | None = None
    fresh_pool: bool = False
    units: list[int] | None = None
    trace: str | None = None
    trace_options: Options = Options()
    scratch: str | None = None
    """A folder that lasts as long as the call. `launch` sets it."""
