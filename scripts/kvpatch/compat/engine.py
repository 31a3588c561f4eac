"""`kvpatch.probes.engine`: the simulator, given vLLM's layers instead of a `Layout`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from kvpatch.probes.registry import require
from kvpatch.probes.subject import OTHER, Refused, Subject
from kvpatch.sim import Stalled, traits
from kvpatch.sim.capabilities import has_field
from kvpatch.sim.config import changed
from kvpatch.sim.connectors import simple_offload
from kvpatch.sim.layers import PAGE_BYTES, group_of, spec_of
from kvpatch.sim.simulator import REPLY_TOKEN
from kvpatch.sim.startup import Plan

__all__ = [
    "DENSE",
    "OTHER",
    "REPLY_TOKEN",
    "Engine",
    "Refused",
    "Stalled",
    "has_eagle_drop",
]

DENSE = -1


def has_eagle_drop() -> bool:
    """Whether a drafter can make hits drop their last block."""
    known = traits.eagle_drop or traits.lookahead_hashes
    require(known, "no known way to cache a drafter's KV")
    return traits.eagle_drop


def _padded(layer: Any) -> Any:
    """Any layers may stand side by side, but the planner wants one page size."""
    spec = changed(spec_of(layer), page_size_padded=PAGE_BYTES)
    return replace(layer, spec=spec) if traits.layer_configs else spec


class Engine(Subject):
    """One group for each of `layers`. Retention is the release's default unless set.

    `lookahead` adds a drafter that reads so many tokens ahead, and `drop` prefers
    the EAGLE drop to lookahead hashes. `offload` adds the simple CPU offload
    connector. `scheduling` sets SchedulerConfig's fields.
    """

    def __init__(
        self,
        *layers: Any,
        unit: int | None = None,
        blocks: int = 2000,
        retention: int | None = None,
        caching: bool = True,
        events: bool = False,
        dcp: int = 1,
        lookahead: int = 0,
        drop: bool = False,
        offload: bool = False,
        **scheduling: Any,
    ) -> None:
        self._scheduling = scheduling
        groups = [group_of(f"layer{i}", _padded(one)) for i, one in enumerate(layers)]
        retention = traits.default_retention if retention is None else retention
        super().__init__(
            connect={"groups": groups, **(simple_offload(blocks) if offload else {})},
            unit=unit,
            num_blocks=blocks,
            retention=None if retention == DENSE else retention,
            prefix_caching=caching,
            kv_events=events,
            dcp=dcp,
            lookahead=lookahead,
            eagle_drop=drop,
            spec_tokens=0,
            async_scheduling=scheduling.get("async_scheduling", False),
        )
        self.config.num_speculative_tokens = self.scheduler.num_spec_tokens = 0
        self.cache.hash_block_size = self.scheduler.hash_block_size
        self.drops = self.layout.eagle_drop

    def _plan(self, groups: Sequence[Any]) -> Plan:
        settings = self.config.scheduler_config
        for name, value in self._scheduling.items():
            require(has_field(settings, name), f"no setting {name}")
            setattr(settings, name, value)
        if self.layout.eagle_drop:
            # Nothing is drafted, but a new scheduler reads the lookahead from here.
            self.config.num_speculative_tokens = self.layout.lookahead
        return super()._plan(groups)

    def run(self, prompt: Iterable[int], max_tokens: int = 1) -> None:
        """Serve one request to its end, and leave any others running."""
        request = self.add(prompt, max_tokens)
        try:
            self.drain(until=request.is_finished)
        except Stalled:
            raise Stalled(f"stuck at token {request.num_computed_tokens}") from None
        self.step()

    hit = Subject.lookup
