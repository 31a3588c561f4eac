"""Random traffic through the shadow worker, and proof that it notices faults."""

from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings, strategies
from scenarios import run_random_scenario
from shadow_engine import ShadowEngine, text
from shadow_worker import WrongKV
from vllm.v1.core.single_type_kv_cache_manager import (
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)

from kvpatch.sim import Group, Layout, traits


@settings(
    max_examples=500,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(strategies.randoms(use_true_random=True))
def test_no_wrong_read_chained_copy_leak_or_stall(rng):
    engine = run_random_scenario(rng)
    assert all(request.is_finished() for request in engine.requests.values())


def test_twin_continuations_copy_only_written_pages():
    engine = ShadowEngine(Layout((Group("full", 816), Group("mamba", 816)), 16))
    engine.serve(text(6000))
    # 0.35.0 keys a prompt below its last token, and 0.28.0 at its end too.
    first_hit = 5984 if traits.lookahead_hashes else 6000
    assert min(engine.burst([text(9000)] * 2)) == first_hit


def test_worker_notices_a_copy_of_an_unwritten_page(monkeypatch):
    monkeypatch.setattr(
        SingleTypeKVCacheManager, "copies_unwritten_kv", lambda *args: False
    )
    engine = ShadowEngine(Layout((Group("full", 32), Group("swa", 32, 64)), 4))
    with pytest.raises(WrongKV, match="reads wrong KV"):
        engine.burst([text(50)] * 2)


def unchecked_window():
    """A context in which a lookup checks the last page of a window alone."""
    if traits.layer_configs:
        return mock.patch.object(
            SlidingWindowManager, "sliding_window_reach", return_value=1
        )
    lookup = SlidingWindowManager.find_longest_cache_hit

    def narrow(kv_cache_spec, **arguments):
        spec = replace(kv_cache_spec, sliding_window=2)
        return lookup(kv_cache_spec=spec, **arguments)

    return mock.patch.object(SlidingWindowManager, "find_longest_cache_hit", narrow)


def test_worker_notices_a_window_that_is_not_checked():
    engine = ShadowEngine(Layout((Group("full", 32), Group("swa", 32, 64)), 4))
    name = engine.add(text(150), max_tokens=2).request_id
    engine.step()
    inner_page = engine.worker.seqs[name].tables[1][3]
    engine.drain()
    engine.pool.evict_blocks({inner_page})
    with unchecked_window(), pytest.raises(WrongKV, match="reads wrong KV"):
        engine.serve(text(150))


def test_worker_notices_a_dropped_copy(monkeypatch):
    engine = ShadowEngine(Layout((Group("full", 32), Group("swa", 32, 64)), 4))
    engine.serve(text(50))
    monkeypatch.setattr(engine.worker, "copy", lambda copies: None)
    with pytest.raises(WrongKV, match="reads wrong KV"):
        engine.serve(text(50))
