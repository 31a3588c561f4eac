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


@functools.cache
def _hash_function() -> Any:
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import init_none_hash

    init_none_hash(sha256)
    return sha256


class Engine:
    """One group for each of `layers`. Retention is the release's default unless set."""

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
    ) -> None:
        from vllm.config import KVEventsConfig
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher

        names = ("num_hash_lookahead_tokens", "num_prefill_lookahead_tokens")
        config = make_config(**dict.fromkeys(names if lookahead else (), lookahead))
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
        env = {}
        if has_field(cache, "prefix_cache_retention_interval"):
            interval = config.cache_config.prefix_cache_retention_interval
            if retention is not None:
                interval = None if retention == DENSE else retention
            config.cache_config.prefix_cache_retention_interval = interval
            cache.prefix_cache_retention_interval = interval
        elif retention not in (None, DENSE):
            env = {"VLLM_PREFIX_CACHE_RETENTION_INTERVAL": str(retention)}
        hashed_ahead = [lookahead] if _has_lookahead_hashes() else []
        with mock.patch.dict(os.environ, env):
            try:
                if lookahead and not hashed_ahead:
                    self.scheduler = _make_eagle_scheduler(config, cache, lookahead)
                else:
                    self.scheduler = _make_scheduler(config, cache)
            except ValueError as error:
                raise Refused(error) from error
        self.manager = self.scheduler.kv_cache_manager
        self._hasher = get_request_block_hasher(
            cache.hash_block_size, _hash_function(), *hashed_ahead
        )
        self._ids = itertools.count()
        self.chunk_ends: set[int] = set()
        """Each position at which a forward pass has ended."""

    def request(self, prompt: Iterable[int], max_tokens: int = 1) -> Any:
        from vllm.sampling_params import SamplingParams
        from vllm.v1.request import Request

        params = SamplingParams(max_tokens=max_tokens)
        name = str(next(self._ids))
        return Request(name, list(prompt), params, None, block_hasher=self._hasher)

    def step(self) -> Any:
        """Schedule one step, answer it as a worker would, and return what it ran."""
        from vllm.v1.outputs import ModelRunnerOutput

        output = self.scheduler.schedule()
        names = list(output.num_scheduled_tokens)
        requests = [self.scheduler.requests[name] for name in names]
        self.chunk_ends.update(request.num_computed_tokens for request in requests)
        fields: dict[str, Any] = {
            "req_ids": names,
            "sampled_token_ids": [
                [REPLY_TOKEN] * (request.num_computed_tokens >= request.num_tokens)
                for request in requests
            ],
        }
        if has_field(ModelRunnerOutput, "req_id_to_index"):
            fields["req_id_to_index"] = {name: i for i, name in enumerate(names)}
        self.scheduler.update_from_output(output, ModelRunnerOutput(**fields))
        return output

    def run(self, prompt: Iterable[int], max_tokens: int = 1) -> None:
        """Serve one request to its end."""
        request = self.request(prompt, max_tokens)
        self.scheduler.add_request(request)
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

    def evict(self, blocks: Iterable[int]) -> None:
        self.manager.evict_blocks(set(blocks))

    def hit(self, prompt: Iterable[int]) -> int:
        """Return how many tokens of `prompt` the prefix cache would supply."""
        return self.manager.get_computed_blocks(self.request(prompt))[1]


def _make_scheduler(config: Any, cache: Any) -> Any:
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.structured_output import StructuredOutputManager

    block, unit = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
    cache.hash_block_size = unit
    if resolve := getattr(kv_cache_utils, "resolve_cache_hit_alignment_tokens", None):
        cache.cache_hit_alignment_tokens = resolve(cache, config, block, unit)
    if resolve := getattr(kv_cache_utils, "resolve_partial_hash_hits", None):
        cache.partial_hash_hits = resolve(cache.kv_cache_groups, config)
    return Scheduler(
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
