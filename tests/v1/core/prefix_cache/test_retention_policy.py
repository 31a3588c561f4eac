# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the core offers a `RetentionPolicy`."""

import pytest

from tests.v1.core.prefix_cache.resume_utils import Server, text
from vllm.v1.core.retention_policy import RetentionPolicy, Stops
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

pytestmark = pytest.mark.cpu_test


class OnePoint(RetentionPolicy):
    """Caches one position of every prompt."""

    def __init__(self, server, position):
        self.managers = server.manager.coordinator.single_type_managers
        self.position = position

    def get_stops(self, request, num_computed_tokens):
        return Stops([self.position])

    def on_cached(self, request, num_tokens):
        if request.num_computed_tokens < self.position <= num_tokens:
            for manager in self.managers:
                manager.cache_resume_point(request, self.position)


@pytest.mark.parametrize("position", [256, 336])
@pytest.mark.parametrize("kind", ["swa", "mamba"])
def test_a_policy_adds_a_point(kind, position, monkeypatch):
    # Full attention needs its index to hit at a branch inside a block.
    monkeypatch.setattr(RetentionPolicy, "learns_branches", True)

    def hit(make_policy):
        server = Server(kind, unit=16)
        server.manager.retention_policy = make_policy(server)
        server.serve(text(position + 400))
        return server.lookup(text(position) + text(20, seed=3))

    assert hit(lambda server: RetentionPolicy()) == 0
    assert hit(lambda server: OnePoint(server, position)) == position


def test_a_window_that_forbids_same_step_hits_defers_those_on_a_policys_point():
    server = Server("swa")
    server.manager.retention_policy = OnePoint(server, 256)
    window = server.manager.coordinator.single_type_managers[1]
    assert isinstance(window, SlidingWindowManager)
    window.same_step_hits = False
    server.add(text(700))
    server.add(text(256) + text(20, seed=2))
    server.step()
    assert server.chunks == [700]


@pytest.mark.parametrize("needless, chunks", [(None, [384, 112, 4]), (496, [384, 116])])
def test_a_policy_can_do_without_the_stop_at_a_prompts_end(needless, chunks):
    server, policy = Server("mamba", unit=16), RetentionPolicy()
    vars(policy)["get_stops"] = lambda *args: Stops(needless=needless)
    server.manager.retention_policy = policy
    server.serve(text(500))
    assert server.chunks == chunks


@pytest.mark.parametrize("keeps_window", [False, True])
def test_a_reply_can_hold_the_window_of_its_last_boundary(keeps_window):
    server = Server("swa")
    server.manager.retention_policy = RetentionPolicy()
    window = server.manager.coordinator.single_type_managers[1]
    window.keeps_reply_window = keeps_window
    request = server.add(text(200), max_tokens=200)
    while request.num_computed_tokens < 384:
        server.step()
    # The last step began at 383, whose window starts at 256.
    assert window.req_to_blocks[request.request_id][1].is_null != keeps_window
