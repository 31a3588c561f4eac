"""Requests from token arrays, and bare lookups, for prompts of any length."""

import inspect
from collections.abc import Callable
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request

_TAKES_ARRAYS = "ndarray" in str(
    inspect.signature(Request).parameters["prompt_token_ids"].annotation
)


def from_array(
    name: str, prompt: Any, max_tokens: int, hasher: Callable[[Any], list[bytes]]
) -> Any:
    """Pass an int32 array the way that the pin's front end does."""
    tokens = prompt if _TAKES_ARRAYS else prompt.tolist()
    params = SamplingParams(max_tokens=max_tokens)
    return Request(name, tokens, params, None, block_hasher=hasher)


def hits(output: Any) -> dict[str, int]:
    """The cached tokens of each request that a step admits."""
    return {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}


def lookup(scheduler: Any, request: Any) -> int:
    """The hit that `request` would get. Nothing is allocated."""
    return scheduler.kv_cache_manager.get_computed_blocks(request)[1]


def propose(scheduler: Any, names: list[str], count: int) -> None:
    """Give each of the requests `count` draft tokens for its next step."""
    scheduler.update_draft_token_ids(DraftTokenIds(names, [[0] * count for _ in names]))


def record_events(scheduler: Any) -> list[Any]:
    """Return a list that gains each KV event that the scheduler publishes."""
    events: list[Any] = []
    scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)
    return events


def cached_keys(scheduler: Any) -> int:
    """How many hash keys the pool holds."""
    return len(scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block)
