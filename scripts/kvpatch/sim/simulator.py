"""The engine's step loop, around the real scheduler and a worker of your choice."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from kvpatch.sim import connectors
from kvpatch.sim.capabilities import as_built, cache_utils, traits, vllm
from kvpatch.sim.config import make_config
from kvpatch.sim.layers import groups_of
from kvpatch.sim.layout import Layout
from kvpatch.sim.startup import Plan, make_scheduler, plan_pool

REPLY_TOKEN = 7
_PATIENCE = 250
"""Steps after which some request must have got further."""
_FILLER = 1 << 30
"""No other prompt has tokens this high."""

Hasher = Callable[[Any], list[bytes]]


class Stalled(AssertionError):
    """No request gets any further."""


class Worker(Protocol):
    def execute(self, output: Any) -> Any:
        """Answer a SchedulerOutput, with `step_result`."""


@functools.cache
def _outputs() -> Any:
    return vllm("v1.outputs")


def step_result(sampled: dict[str, list[int]], connector_output: Any = None) -> Any:
    """Return a worker's answer, from each scheduled request's new tokens."""
    fields: dict[str, Any] = {}
    if traits.indexed_results:
        fields["req_id_to_index"] = {name: row for row, name in enumerate(sampled)}
    return _outputs().ModelRunnerOutput(
        req_ids=list(sampled),
        sampled_token_ids=list(sampled.values()),
        kv_connector_output=connector_output,
        **fields,
    )


class NullWorker:
    """Computes nothing. It accepts half of the drafts, rounded up.

    Of either CPU tier's jobs, it ends a load in the same step and a store in the
    next, which is the soonest that vLLM's worker can.
    """

    def __init__(self, simulator: "Simulator") -> None:
        self._scheduler = simulator.scheduler
        self._requests = simulator.scheduler.requests
        self.reply_tokens: dict[str, int] = {}
        """The token that a request's reply repeats, if not REPLY_TOKEN."""
        self.blocks_loaded = 0
        self.blocks_stored = 0
        self._offloads = connectors.offloads(simulator.scheduler)
        self._stores: dict[int, Any] = {}
        self._last_jobs: Any = None

    def _transfer(self, jobs: Any) -> Any:
        loads, stores, self._stores = jobs.load_jobs, self._stores, jobs.store_jobs
        self.blocks_loaded += sum(len(j.dst_spec.block_ids) for j in loads.values())
        self.blocks_stored += sum(len(j.src_spec.block_ids) for j in stores.values())
        return connectors.offload_report(self._scheduler, loads, stores)

    def sample(self, name: str, count: int) -> list[int]:
        """Return a request's next tokens."""
        return [self.reply_tokens.get(name, REPLY_TOKEN)] * count

    def execute(self, output: Any) -> Any:
        drafts, sampled = output.scheduled_spec_decode_tokens, {}
        for name in output.num_scheduled_tokens:
            samples = not self._requests[name].is_prefill_chunk
            count = samples * (1 + (len(drafts.get(name, ())) + 1) // 2)
            sampled[name] = self.sample(name, count)
        jobs = output.kv_connector_metadata
        if jobs is None:
            return step_result(sampled)
        if self._offloads:
            return step_result(sampled, self._transfer(jobs))
        earlier, self._last_jobs = self._last_jobs, jobs
        return step_result(sampled, connectors.simple_offload_report(jobs, earlier))


@functools.cache
def _hash_function() -> Any:
    sha256 = vllm("utils.hashing").sha256
    cache_utils().init_none_hash(sha256)
    return sha256


def make_hasher(scheduler: Any) -> Hasher:
    lookahead = scheduler.vllm_config.num_hash_lookahead_tokens
    return cache_utils().get_request_block_hasher(
        scheduler.hash_block_size, _hash_function(), *[lookahead] * (lookahead > 0)
    )


def make_request(
    name: str,
    prompt: Any,
    hasher: Hasher,
    max_tokens: int = 1,
    sampling: dict[str, Any] | None = None,
    **fields: Any,
) -> Any:
    """`prompt` is an iterable or an int32 array, and `fields` are Request's."""
    if not hasattr(prompt, "tolist"):
        prompt = list(prompt)
    elif not traits.array_prompts:
        prompt = prompt.tolist()
    params = vllm("sampling_params").SamplingParams(
        max_tokens=max_tokens, **sampling or {}
    )
    request = vllm("v1.request").Request
    return request(name, prompt, params, None, block_hasher=hasher, **fields)


class Simulator:
    """Raises ValueError where vLLM would not start, but takes a pool of any size.

    `worker` makes the worker from this simulator. `connector` is the class of a KV
    connector, of which only the scheduler's side is made. `groups`, which vLLM's
    planner made under the VllmConfig `base`, replace those of the layout.
    `scheduler_cls` is `--scheduler-cls`: a class, or its qualified name.
    `load_failure_policy` is `kv_load_failure_policy`.
    """

    def __init__(
        self,
        layout: Layout,
        worker: Callable[[Any], Worker] = NullWorker,
        *,
        connector: type | None = None,
        connector_settings: dict[str, Any] | None = None,
        groups: Sequence[Any] | None = None,
        base: Any = None,
        scheduler_cls: type | str | None = None,
        load_failure_policy: str = "fail",
    ) -> None:
        # Beside a connector, a release that still has the drop falls back to it.
        layout = replace(layout, eagle_drop=layout.eagle_drop or bool(connector))
        self.layout = layout = as_built(layout)
        self.config = config = make_config(layout, base)
        if scheduler_cls:
            config.scheduler_config.scheduler_cls = scheduler_cls
        kinds = {group.kind for group in layout.groups}
        if not (traits.retention_setting or groups or kinds & {"swa", "mamba"}):
            # The variable is refused where no group is sparse.
            config.cache_config.prefix_cache_retention_interval = None
        if connector:
            config.kv_transfer_config = vllm("config").KVTransferConfig(
                **connectors.transfer_config(connector, connector_settings),
                kv_load_failure_policy=load_failure_policy,
            )
        plan = self._plan(groups or groups_of(layout))
        self.cache = plan.cache
        if traits.unit_blocks and not groups:
            planned = zip(layout.groups, plan.cache.kv_cache_groups, strict=True)
            built = tuple(replace(group, page=g.block_size) for group, g in planned)
            self.layout = replace(layout, groups=built)
        self.scheduler = make_scheduler(plan, layout.encoder_budget)
        self.manager = self.scheduler.kv_cache_manager
        self.pool = self.manager.block_pool
        self.hasher = make_hasher(self.scheduler)
        self.num_steps = 0
        self.hits: dict[str, int] = {}
        """The cached tokens with which each request was first admitted."""
        self._names = map(str, itertools.count())
        self._in_flight: deque[tuple[Any, Any]] = deque()
        self.worker: Any = worker(self)

    def _plan(self, groups: Sequence[Any]) -> Plan:
        return plan_pool(self.config, groups, self.layout.num_blocks)

    def request(
        self,
        prompt: Iterable[int],
        max_tokens: int = 1,
        hasher: Hasher | None = None,
        **fields: Any,
    ) -> Any:
        """Return a request that the scheduler has not seen. See `make_request`."""
        name = next(self._names)
        return make_request(name, prompt, hasher or self.hasher, max_tokens, **fields)

    def add(self, prompt: Iterable[int], max_tokens: int = 1, **fields: Any) -> Any:
        request = self.request(prompt, max_tokens, **fields)
        self.scheduler.add_request(request)
        return request

    def abort(self, request: Any) -> None:
        """End a request as a stop string or a disconnect does."""
        aborted = vllm("v1.request").RequestStatus.FINISHED_ABORTED
        self.scheduler.finish_requests(request.request_id, aborted)

    def step(self) -> Any:
        """Schedule and run one step, and return its SchedulerOutput.

        Under async scheduling the scheduler hears of it only after the next.
        """
        self.num_steps += 1
        output = self.scheduler.schedule()
        for new in output.scheduled_new_reqs:
            self.hits.setdefault(new.req_id, new.num_computed_tokens)
        self._in_flight.append((output, self.worker.execute(output)))
        overlaps = self.layout.async_scheduling and output.num_scheduled_tokens
        if not overlaps or len(self._in_flight) > 1:
            self._deliver()
        return output

    def _deliver(self) -> None:
        output, result = self._in_flight.popleft()
        self.scheduler.update_from_output(output, result)
        if self.layout.spec_tokens and not self.layout.async_scheduling:
            drafts = [[0] * self.layout.spec_tokens for _ in result.req_ids]
            self.scheduler.update_draft_token_ids(
                _outputs().DraftTokenIds(result.req_ids, drafts)
            )

    def drain(self, until: Callable[[], bool] | None = None) -> None:
        """Step until every request has ended, or `until` holds. May raise Stalled."""
        requests = self.scheduler.requests
        furthest: dict[str, int] = {}
        for count in itertools.count(1):
            if not requests or (until and until()):
                break
            self.step()
            if count % _PATIENCE == 0:
                # A request that is preempted again and again gets no further.
                before, furthest = furthest, {}
                for name, request in requests.items():
                    progress = request.num_tokens + request.num_computed_tokens
                    furthest[name] = max(progress, before.get(name, 0))
                if requests and before == furthest:
                    raise Stalled(f"requests {', '.join(requests)} are stuck")
        while self._in_flight and not requests:
            self._deliver()
        if not requests and connectors.offloads(self.scheduler):
            self._finish_stores()

    def _finish_stores(self) -> None:
        """Take the empty steps in which the engine lets the last stores end."""
        for _ in range(_PATIENCE):
            if not self.scheduler.has_requests():
                return
            self.step()
        raise Stalled("the connector's stores never end")

    def serve(self, prompt: Iterable[int], max_tokens: int = 1, **fields: Any) -> int:
        """Run a request, and any others, to the end. Return its hit."""
        request = self.add(prompt, max_tokens, **fields)
        self.drain()
        return self.hits[request.request_id]

    def lookup(self, prompt: Iterable[int]) -> int:
        """Return the hit that `prompt` would get. Nothing is allocated."""
        return self.manager.get_computed_blocks(self.request(prompt))[1]

    def fill_pool(self, num_blocks: int = 0) -> None:
        """Serve one-off prompts until every block, or so many, has been cached once."""
        layout = self.layout
        length = layout.max_model_len - layout.spec_tokens - 2
        blocks = sum(
            min(length, group.window or length) // layout.span(group)
            for group in layout.groups
            if group.kind != "mamba"
        )
        blocks = blocks or max(length // self.scheduler.block_size, 1)
        for index in range(max(num_blocks, layout.num_blocks) // blocks + 1):
            self.serve([_FILLER + index] * length)
        self.hits.clear()
