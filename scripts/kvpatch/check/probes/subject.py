"""The simulator, with the short cuts that probes take."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from kvpatch.check.probes.registry import crash, require
from kvpatch.sim import Group, Layout, Simulator, Stalled, traits

OTHER = 99_999
"""A token that is in no `range` used as a prompt."""
DENSE = None

full = partial(Group, "full")
sliding = partial(Group, "swa")
mamba = partial(Group, "mamba")


class Subject(Simulator):
    """`settings` are Layout's. Retention is the release's default unless set."""

    def __init__(
        self, *groups: Group, connect: dict[str, Any] | None = None, **settings: Any
    ) -> None:
        known = traits.eagle_drop or traits.lookahead_hashes
        require(known, "no known way to cache a drafter's KV")
        defaults: dict[str, Any] = {
            "num_blocks": 2000,
            "max_model_len": 1 << 15,
            "max_num_seqs": 8,
            "retention": traits.default_retention,
            "spec_tokens": settings.get("lookahead", 0),
        }
        super().__init__(Layout(groups, **defaults | settings), **connect or {})
        self.chunk_ends: set[int] = set()
        """Each position at which a forward pass has ended."""

    def override(self, **settings: Any) -> None:
        """Set what the scheduler would have read from a connector or a drafter."""
        for name, value in settings.items():
            require(hasattr(self.scheduler, name), f"the scheduler has no {name}")
            setattr(self.scheduler, name, value)

    def step(self) -> Any:
        requests = dict(self.scheduler.requests)
        output = super().step()
        ran = output.num_scheduled_tokens
        self.chunk_ends.update(requests[name].num_computed_tokens for name in ran)
        return output

    def run(self, prompt: Iterable[int], max_tokens: int = 1) -> None:
        """Serve one request. Its blocks may be indexed only when a step starts."""
        self.serve(prompt, max_tokens)
        self.step()

    def prefill(self, prompt: Iterable[int], chunks: Sequence[int]) -> list[list[int]]:
        """Cache a prompt in exactly these chunks, and return its block tables."""
        request = self.request(prompt)
        for size in chunks:
            if self.manager.allocate_slots(request, size) is None:
                raise Stalled("the pool is too small for the probe")
            request.num_computed_tokens += size
            self.manager.new_step_starts()
        tables = list(self.manager.get_block_ids(request.request_id))
        self.manager.free(request)
        return tables

    def add_input(self, session: Any, *request: Any, **fields: Any) -> None:
        """Send a streaming-input session its next input."""
        more = self.request(*request, resumable=True, **fields)
        more.request_id = session.request_id
        self.scheduler.add_request(more)

    def forget(self) -> None:
        """Empty the device's cache, and leave a connector's."""
        require(self.scheduler.reset_prefix_cache(), "the device's cache stays")

    def blocks(self, request: Any, group: int) -> list[Any]:
        """Return the blocks that a request holds in one group."""
        table = self.manager.get_blocks(request.request_id).blocks[group]
        return [block for block in table if not block.is_null]

    def evict(self, blocks: Iterable[int]) -> None:
        self.manager.evict_blocks(set(blocks))

    @classmethod
    def with_unit(cls, *groups: Group, **settings: Any) -> "Subject":
        """Return a subject with a unit of 16, or end the probe if vLLM refuses that."""
        cls(*groups, **settings)  # So that a refusal below is of the unit.
        with crash(refusal=ValueError):
            return cls(*groups, unit=16, **settings)

    @staticmethod
    def stored_blocks(*steps: Any) -> list[int]:
        """Return the blocks that OffloadingConnector stores in these steps."""
        jobs = (
            j for step in steps for j in step.kv_connector_metadata.store_jobs.values()
        )
        return [block for job in jobs for block in job.src_spec.block_ids.tolist()]
