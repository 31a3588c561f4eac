"""`kvpatch.probes.layers`: describe layers and plan their groups on any release."""

from typing import Any

from kvpatch.probes import specs
from kvpatch.probes.specs import fp8, full, plan
from kvpatch.sim import layers, traits
from kvpatch.sim.capabilities import has_field, interface, planner
from kvpatch.sim.layers import group_of, spec_of

__all__ = [
    "chunked",
    "dflash",
    "fp8",
    "full",
    "group_of",
    "has_field",
    "interface",
    "mamba",
    "plan",
    "planner",
    "sliding",
    "spec_of",
    "specs_in",
]


def sliding(
    page: int, window: int, *, mla: bool = False, extra: int = 0, **fields: Any
) -> Any:
    """`extra` is how many tokens multi-module MTP keeps below the window."""
    policy = {"extra_retained_tokens": extra} if extra else None
    return specs.sliding(page, window, mla=mla, policy=policy, **fields)


def chunked(page: int, chunk: int, **fields: Any) -> Any:
    return specs.attention("chunked", page, chunk, **fields)


def dflash(page: int, window: int) -> Any | None:
    """Return a DFlash drafter's layer, or None where it has no manager of its own."""
    if not traits.dflash:
        return None
    policy = {
        "num_speculative_tokens": 3,
        "num_lookahead_tokens": 3,
        "max_in_flight_steps": 1,
    }
    return specs.attention("dflash", page, window, policy=policy)


def mamba(page: int) -> Any:
    import torch

    return layers.layer("mamba", block_size=page, shapes=((8,),), dtypes=(torch.uint8,))


def specs_in(groups: list[Any]) -> dict[str, Any]:
    return layers.specs_in(*groups)
