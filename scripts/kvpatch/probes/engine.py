"""The real scheduler of any release, set up as the engine does, with no worker."""

import functools
import inspect
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any
from unittest import mock

from kvpatch.probes.config import make_config
from kvpatch.probes.layers import group_of, has_field, interface, spec_of
from kvpatch.probes.registry import require

REPLY_TOKEN = 7
OTHER = 99_999
"""A token that is in no `range` used as a prompt."""
DENSE = -1


class Refused(Exception):
    """vLLM would not start with these settings."""


class Stalled(Exception):
    """The scheduler stopped making progress on a request."""


def _has_lookahead_hashes() -> bool:
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher

    parameters = inspect.signature(get_request_block_hasher).parameters
    return "num_hash_lookahead_tokens" in parameters


def has_eagle_drop() -> bool:
    """Whether a drafter can make hits drop their last block.

    Lookahead hashes replace the drop, at first only where there is no connector.
    """
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    drops = "use_eagle" in inspect.signature(KVCacheManager).parameters
    require(drops or _has_lookahead_hashes(), "no known way to cache a drafter's KV")
    return drops


@functools.cache
def _hash_function() -> Any:
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import init_none_hash

    init_none_hash(sha256)
    return sha256


class Engine:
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
        from vllm.config import KVEventsConfig
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher

        drop = has_eagle_drop() if drop else not _has_lookahead_hashes()
        hashed_ahead = [] if drop else [lookahead]
        drafter = {
            "num_hash_lookahead_tokens": sum(hashed_ahead),
            "num_prefill_lookahead_tokens": lookahead,
        }
        config = make_config(**drafter if lookahead else {})
        for name, value in scheduling.items():
            require(has_field(config.scheduler_config, name), f"no setting {name}")
            setattr(config.scheduler_config, name, value)
        config.parallel_config.decode_context_parallel_size = dcp
        if events:
            config.kv_events_config = KVEventsConfig(
                enable_kv_cache_events=True, publisher="null"
            )
        vars(config.cache_config).update(
            block_size=min(spec_of(layer).block_size for layer in layers),
            num_gpu_blocks=blocks,
            prefix_match_unit=unit,
            enable_prefix_caching=caching,
        )
        groups = [group_of(f"layer{i}", layer) for i, layer in enumerate(layers)]
        cache = interface().KVCacheConfig(blocks, [], groups)
        if offload:
            _add_offload(config, cache)
        env = {}
        if has_field(cache, "prefix_cache_retention_interval"):
            interval = config.cache_config.prefix_cache_retention_interval
            if retention is not None:
                interval = None if retention == DENSE else retention
            config.cache_config.prefix_cache_retention_interval = interval
            cache.prefix_cache_retention_interval = interval
        elif retention not in (None, DENSE):
            env = {"VLLM_PREFIX_CACHE_RETENTION_INTERVAL": str(retention)}
        with mock.patch.dict(os.environ, env):
            try:
                if lookahead and drop:
                    self.scheduler = _make_eagle_scheduler(config, cache, lookahead)
                else:
                    self.scheduler = _make_scheduler(config, cache)
            except ValueError as error:
                raise Refused(error) from error
        self.config, self.cache = config, cache
        self.drops = bool(lookahead and drop)
        self.manager = self.scheduler.kv_cache_manager
        self._hasher = get_request_block_hasher(
            cache.hash_block_size, _hash_function(), *hashed_ahead
        )
        self._ids = itertools.count()
        self._in_flight: list[tuple[Any, list[list[int]]]] = []
        self.chunk_ends: set[int] = set()
        """Each position at which a forward pass has ended."""

    def override(self, **settings: Any) -> None:
        """Set what the scheduler would have read from a connector or a drafter."""
        for name, value in settings.items():
            require(hasattr(self.scheduler, name), f"the scheduler has no {name}")
            setattr(self.scheduler, name, value)

    def request(self, prompt: Iterable[int], max_tokens: int = 1, **fields: Any) -> Any:
        from vllm.sampling_params import SamplingParams
        from vllm.v1.request import Request

        params = SamplingParams(max_tokens=max_tokens)
        name = str(next(self._ids))
        return Request(
            name, list(prompt), params, None, block_hasher=self._hasher, **fields
        )

    def add(self, prompt: Iterable[int], max_tokens: int = 1, **fields: Any) -> Any:
        request = self.request(prompt, max_tokens, **fields)
        self.scheduler.add_request(request)
        return request

    def step(self) -> Any:
        """Schedule one step, and return what it runs.

        It is answered as a worker would. Under async scheduling that happens
        only once the next step has been scheduled.
        """
        output = self.scheduler.schedule()
        requests = [self.scheduler.requests[n] for n in output.num_scheduled_tokens]
        self.chunk_ends.update(request.num_computed_tokens for request in requests)
        sampled = [
            [REPLY_TOKEN] * (request.num_computed_tokens >= request.num_tokens)
            for request in requests
        ]
        self._in_flight.append((output, sampled))
        if len(self._in_flight) > self.config.scheduler_config.async_scheduling:
            self._answer(*self._in_flight.pop(0))
        return output

    def _answer(self, output: Any, sampled: list[list[int]]) -> None:
        from vllm.v1.outputs import ModelRunnerOutput

        names = list(output.num_scheduled_tokens)
        fields: dict[str, Any] = {"req_ids": names, "sampled_token_ids": sampled}
        if has_field(ModelRunnerOutput, "req_id_to_index"):
            fields["req_id_to_index"] = {name: i for i, name in enumerate(names)}
        self.scheduler.update_from_output(output, ModelRunnerOutput(**fields))

    def run(self, prompt: Iterable[int], max_tokens: int = 1) -> None:
        """Serve one request to its end."""
        request = self.add(prompt, max_tokens)
        idle = 0
        while not request.is_finished():
            idle = 0 if self.step().total_num_scheduled_tokens else idle + 1
            if idle > 3:
                raise Stalled(f"stuck at token {request.num_computed_tokens}")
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

    def blocks(self, request: Any, group: int) -> list[Any]:
        """Return the blocks that a request holds in one group."""
        table = self.manager.get_blocks(request.request_id).blocks[group]
        return [block for block in table if not block.is_null]

    def evict(self, blocks: Iterable[int]) -> None:
        self.manager.evict_blocks(set(blocks))

    def hit(self, prompt: Iterable[int]) -> int:
        """Return how many tokens of `prompt` the prefix cache would supply."""
        return self.manager.get_computed_blocks(self.request(prompt))[1]


def _add_offload(config: Any, cache: Any) -> None:
    """Offload to a pool of the same size. Only the scheduler's side is made."""
    from vllm.config import KVTransferConfig

    size = 1 << 20
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="SimpleCPUOffloadConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": size},
    )
    tensor = interface().KVCacheTensor
    place: dict[str, Any] = {"shared_by": []}
    if has_field(tensor, "layers"):
        place = {"layers": [], "layer_stride": 0, "block_stride": 0}
    cache.kv_cache_tensors = [tensor(size=size, **place)]


def _make_scheduler(config: Any, cache: Any) -> Any:
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.structured_output import StructuredOutputManager

    block, unit = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
    cache.hash_block_size = unit
    if resolve := getattr(kv_cache_utils, "resolve_cache_hit_alignment_tokens", None):
        cache.cache_hit_alignment_tokens = resolve(cache, config, block, unit)
    if resolve := getattr(kv_cache_utils, "resolve_partial_hash_hits", None):
        cache.partial_hash_hits = resolve(cache.kv_cache_groups, config)
    return (AsyncScheduler if config.scheduler_config.async_scheduling else Scheduler)(
        vllm_config=config,
        kv_cache_config=cache,
        structured_output_manager=StructuredOutputManager(config),
        block_size=block,
        hash_block_size=unit,
    )


def _make_eagle_scheduler(config: Any, cache: Any, lookahead: int) -> Any:
    """Set what releases without lookahead hashes read from a drafter's config."""
    from vllm.v1.core.sched import scheduler as module

    drafter = {"use_eagle": True, "num_prefill_lookahead": lookahead}
    manager = module.KVCacheManager
    with mock.patch.object(
        module, "KVCacheManager", lambda **k: manager(**k | drafter)
    ):
        scheduler = _make_scheduler(config, cache)
    require(drafter.keys() <= vars(scheduler).keys(), "no multi-module MTP here")
    vars(scheduler).update(drafter, use_eagle_block_drop=True)
    return scheduler
