# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The adaptive retention policy: what it adds, its bound, and what it gives up."""

import pytest

from tests.v1.core.prefix_cache.resume_utils import Server, text
from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

pytestmark = pytest.mark.cpu_test


def _num_extra_blocks(server):
    from vllm.v1.core.retention.points import Kind

    claims = (block.claim for block in server.pool.blocks if block.claim)
    return sum(not claim.is_spare and claim.kind < Kind.PROMPT for claim in claims)


def _lose_hits(server):
    """Prompts come back only after the LRU has turned over."""
    for seed in range(5000, 5003):
        server.serve(text(4000, seed))
        server.serve_others(server.pool.num_gpu_blocks)
        assert server.serve(text(4000, seed)) == 0


def _keeps_first_turn(server, seed, is_replayed=False):
    """Whether a conversation's first turn still hits after its second."""
    server.serve(text(300, seed))
    server.serve(text(600, seed))
    server.evict_spare_blocks()
    hit = server.serve if is_replayed else server.lookup
    return hit(text(300, seed)) == 256


@pytest.mark.parametrize("policy, hit", [("adaptive", 1280), ("fixed", 896)])
def test_next_turn_resumes_after_the_reply(policy, hit):
    server = Server("swa", prefix_cache_resume_policy=policy)
    server.serve(text(1000), max_tokens=300)
    server.evict_spare_blocks()
    assert server.lookup(text(1000) + text(300, seed=0) + text(50, seed=2)) == hit


def test_follow_up_that_replaces_the_last_tokens_keeps_its_prefix():
    server = Server("swa")
    server.serve(text(1026))
    server.evict_spare_blocks()
    assert server.lookup(text(1020) + text(50, seed=2)) == 896


@pytest.mark.parametrize("allows_spare_blocks, hit", [(True, 512), (False, 0)])
def test_shared_prefix_hits_at_once_while_there_is_room(allows_spare_blocks, hit):
    server = Server("swa", allows_spare_blocks=allows_spare_blocks)
    server.serve(text(512) + text(1000, seed=2))
    assert server.serve(text(512) + text(1000, seed=3)) == hit
    server.evict_spare_blocks()
    assert server.lookup(text(512) + text(1000, seed=4)) == 512


@pytest.mark.parametrize("share", [0, 0.05, 0.2])
@pytest.mark.parametrize("kind", ["swa", "mamba"])
def test_extra_points_fill_their_share_and_no_more(kind, share):
    server = Server(kind, unit=16, num_blocks=201, prefix_cache_extra_share=share)
    counts = []
    for seed in range(2, 40):
        server.serve(text(200, seed))
        counts.append(_num_extra_blocks(server))
    assert share * 200 - 2 <= max(counts) <= share * 200


def test_superseded_points_stay_until_hits_are_lost():
    server = Server("swa")
    server.fill()
    assert all(_keeps_first_turn(server, seed) for seed in range(2, 20))
    _lose_hits(server)
    assert not _keeps_first_turn(server, 20)
    assert server.lookup(text(600, 20)) == 512


def test_superseded_points_stay_once_requests_return_to_them():
    server = Server("swa")
    _lose_hits(server)
    kept = [_keeps_first_turn(server, seed) for seed in range(2, 20)]
    assert not kept[-1]
    kept = [_keeps_first_turn(server, seed, is_replayed=True) for seed in range(20, 26)]
    assert kept[-3:] == [True] * 3


def test_unused_tips_lose_their_share_and_their_stop_when_hits_are_lost():
    server = Server("mamba", unit=16)
    server.serve(text(500, seed=2))
    assert server.chunks == [384, 112, 4]
    _lose_hits(server)
    server.serve(text(500, seed=3))
    assert server.chunks == [384, 116]


def test_a_tip_that_is_a_prompts_only_state_is_not_extra():
    server = Server("mamba", unit=16, exports=True, prefix_cache_extra_share=0)
    server.serve(text(500))
    server.evict_spare_blocks()
    assert (server.chunks, server.lookup(text(500))) == ([500], 496)


def test_a_tip_does_not_keep_old_mamba_states_from_being_superseded():
    server = Server("mamba", unit=16)
    prompts = [text(400 * turn) for turn in range(1, 5)]
    for prompt in prompts:
        server.serve(prompt)
    server.evict_spare_blocks()
    server.pool.get_new_blocks(server.pool.get_num_uncached_free_blocks(200) + 2)
    assert [server.lookup(prompt) for prompt in prompts] == [0, 0, 1152, 1584]


def test_mamba_stops_before_the_tip_only_after_a_request_would_have_hit_there():
    server = Server("mamba")
    hits, chunks = [], []
    for seed in (2, 3):
        server.serve(text(514, seed))
        chunks.append(server.chunks)
        hits.append(server.serve(text(510, seed) + text(40)))
    assert (chunks, hits) == ([[512, 2], [384, 128, 2]], [0, 384])


def test_mamba_stops_at_a_branch_only_after_a_request_would_have_hit_there():
    server = Server("mamba", unit=16)
    hits = [
        [server.serve(text(336, system) + text(400, seed)) for seed in range(10, 14)]
        for system in (2, 3)
    ]
    assert hits == [[0, 0, 256, 336], [0, 0, 336, 336]]


def test_a_running_requests_point_outlasts_the_lru_once_hits_are_lost():
    server = Server("swa")
    _lose_hits(server)
    running = server.add(text(1000), max_tokens=1000)
    for _ in range(300):
        server.step()
    server.fill()
    assert not running.is_finished()
    assert server.lookup(text(1000)) == 896


def test_a_resumed_request_keys_nothing_that_its_step_has_yet_to_write():
    server = Server("swa", unit=16)
    reply = text(100, seed=0)
    request = server.add(text(130), max_tokens=200)
    while request.num_output_tokens < len(reply):
        server.step()
    server.scheduler.running.remove(request)
    server.scheduler._preempt_request(request, 0)
    server.manager.reset_prefix_cache()
    request.shared_prefix_boundary = 208
    for num_tokens in (144, 80):
        server.manager.new_step_starts()
        server.manager.allocate_slots(request, num_tokens)
        request.num_computed_tokens += num_tokens
    sibling = server.add(text(130) + reply)
    assert server.manager.get_computed_blocks(sibling)[1] <= 144


def test_a_miss_where_no_state_was_ever_kept_is_no_loss():
    server = Server("mamba", unit=16, exports=True)
    server.fill()
    server.serve(text(500))
    server.serve_others(10)
    assert server.serve(text(450) + text(200, seed=2)) == 0
    assert vars(server.manager.retention_policy)["history"].ledger.lost == 0


@pytest.mark.parametrize("offset, chunks", [(500, [576, 64, 2]), (560, [640, 2])])
def test_mamba_does_not_stop_inside_an_image(offset, chunks):
    server = Server("mamba", unit=16)
    scheduler = server.scheduler
    scheduler.scheduler_config.disable_chunked_mm_input = True
    scheduler.max_num_encoder_input_tokens = 100
    scheduler.encoder_cache_manager = EncoderCacheManager(100)
    server.serve(text(514))
    server.serve(text(510) + text(40, seed=2))

    request = server.add(text(642, seed=3), mm_positions=[PlaceholderRange(offset, 40)])
    for _ in chunks:
        server.step()
    assert (request.resume_points[0], server.chunks) == (576, chunks)


def test_a_lone_windows_shared_prefix_is_an_extra_point():
    server = Server("swa", has_full_attention=False, prefix_cache_extra_share=0)
    server.serve(text(512) + text(1000, seed=2))
    assert server.serve(text(512) + text(1000, seed=3)) == 512
    server.evict_spare_blocks()
    assert server.lookup(text(512) + text(1000, seed=4)) == 0


def test_an_extra_point_does_not_renew_an_earlier_turns_blocks():
    """The second turn's slack needs a block of the first's window."""

    def age_of_first_window(**settings):
        server = Server("swa", prefix_cache_extra_share=0, **settings)
        first = server.add(text(300))
        server.step()
        server.serve(text(200, seed=2))
        (block,) = server.pool.get_cached_block(first.block_hashes[1], [1]) or []
        server.serve(text(400))
        server.serve(text(200, seed=3))
        server.serve(text(420))
        server.evict_spare_blocks()
        queue = server.pool.free_block_queue.get_all_free_blocks()
        return sum(b.block_hash is not None for b in queue[queue.index(block) :])

    fixed = age_of_first_window(prefix_cache_resume_policy="fixed")
    assert age_of_first_window() == fixed


def test_an_exported_tip_gets_a_stop_below_it_once_a_request_would_have_hit_there():
    server = Server("mamba", unit=16, exports=True)
    hits, chunks = [], []
    for seed in (2, 3):
        server.serve(text(500, seed))
        chunks.append(server.chunks)
        hits.append(server.serve(text(400, seed) + text(100)))
    assert (chunks, hits) == ([[500], [384, 112, 4]], [0, 384])


def test_a_tip_that_needs_no_unit_gets_no_second_state():
    server = Server("mamba", unit=64, exports=True, attention_block_size=64)
    server.serve(text(500))
    server.serve(text(400) + text(100, seed=2))
    server.serve(text(500, seed=3))
    assert server.chunks == [500]


def test_a_next_turn_that_hits_only_a_system_prompt_makes_it_a_junction():
    server = Server("swa")
    _lose_hits(server)
    assert not [_keeps_first_turn(server, seed) for seed in range(12, 40)][-1]
    first = text(256) + text(500, seed=8)
    request = server.add(first)
    while not request.is_finished():
        server.step()
    (block,) = server.pool.get_cached_block(request.block_hashes[2], [0]) or []
    server.pool.evict_blocks({block.block_id})
    server.evict_spare_blocks()
    server.serve(first + text(300, seed=9))
    server.evict_spare_blocks()
    assert server.lookup(text(256) + text(100, seed=10)) == 256
