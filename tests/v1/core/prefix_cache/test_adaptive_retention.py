# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The adaptive resume policy on the real scheduler."""

import pytest

from tests.v1.core.prefix_cache.resume_utils import END_OF_TURN, Server, text
from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

pytestmark = pytest.mark.cpu_test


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


@pytest.mark.parametrize("kind", ["swa", "mamba"])
def test_a_system_prompt_hits_from_its_second_user(kind):
    server, system = Server(kind, unit=16), [*text(599), END_OF_TURN]
    server.fill()
    assert server.serve(system + text(700, seed=2)) == 0
    server.serve_others(10)
    assert server.serve(system + text(700, seed=3)) == 592
    server.serve_others(100)
    assert server.serve(system + text(700, seed=4)) >= 512


@pytest.mark.parametrize("share", [0, 0.05, 0.2])
@pytest.mark.parametrize("kind", ["swa", "mamba"])
def test_added_points_that_nothing_hits_fill_their_share_and_no_more(kind, share):
    server = Server(kind, unit=16, prefix_cache_extra_share=share)
    for seed in range(2, 40):
        server.serve(text(200, seed))
    server.evict_spare_blocks()
    ends = [block.block_hash_num_tokens for block in server.pool.blocks]
    assert ends.count(192) == share * 200


@pytest.mark.parametrize("kind", ["swa", "mamba"])
def test_more_chats_than_the_share_holds_resume_to_the_unit(kind):
    server = Server(kind, unit=16, prefix_cache_extra_share=0.02)
    server.fill()
    for length in (161, 177, 193):
        hits = [server.serve(text(length, seed)) for seed in range(2, 14)]
    assert hits == [176] * 12


@pytest.mark.parametrize("policy", ["adaptive", "fixed"])
def test_earlier_turns_give_way_when_that_saves_hits(policy):
    """The pool holds the chats, but not with each turn's window."""
    server = Server("swa", num_blocks=135, prefix_cache_resume_policy=policy)
    for start in (130, 770, 1410):
        hits = []
        for seed in range(2, 12):
            hits.append(server.serve(text(start, seed)))
            for length in range(start + 128, start + 640, 128):
                server.serve(text(length, seed))
    assert hits.count(1280) >= 3 if policy == "adaptive" else not any(hits)


def test_misses_that_no_room_would_save_cost_no_earlier_turn():
    server = Server("swa")
    for seed in [*range(100, 110)] * 3:
        assert server.serve(text(4000, seed)) == 0
    for length in (300, 600, 900):
        server.serve(text(length))
    server.evict_spare_blocks()
    assert server.lookup(text(300)) == 256


def test_a_hit_on_an_added_point_renews_the_page_below_it():
    server = Server("mamba", unit=16)
    for seed in range(2, 12):
        server.serve(text(336) + text(400, seed))
        server.serve_others(50)
    assert server.lookup(text(336) + text(50, seed=20)) == 336
    assert server.lookup(text(300) + text(50, seed=20)) == 256


def test_a_prompts_only_state_is_not_an_added_point():
    server = Server("mamba", unit=16, exports=True, prefix_cache_extra_share=0)
    server.serve(text(500))
    server.evict_spare_blocks()
    assert (server.chunks, server.lookup(text(500))) == ([500], 496)


@pytest.mark.parametrize("first, hit", [(200, 0), (1000, 896)])
def test_mamba_keeps_one_earlier_state_and_that_of_a_long_first_turn(first, hit):
    server = Server("mamba", unit=16, prefix_cache_extra_share=0)
    prompts = [text(first + 400 * turn) for turn in range(4)]
    for prompt in prompts:
        server.serve(prompt)
    server.evict_spare_blocks()
    hits = [server.lookup(prompt) for prompt in prompts[:3]]
    assert hits == [hit, hit, (first + 800) // 128 * 128]


def test_mamba_stops_before_the_end_only_after_a_request_would_have_hit_there():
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


def test_an_export_gets_a_stop_below_it_only_after_a_request_would_have_hit_there():
    server = Server("mamba", unit=16, exports=True)
    hits, chunks = [], []
    for seed in (2, 3):
        server.serve(text(500, seed))
        chunks.append(server.chunks)
        hits.append(server.serve(text(400, seed) + text(100)))
    assert (chunks, hits) == ([[500], [384, 116]], [0, 384])


@pytest.mark.parametrize("offset, chunks", [(500, [576, 64, 2]), (560, [640, 2])])
def test_mamba_does_not_stop_inside_an_image(offset, chunks):
    server = Server("mamba", unit=16)
    scheduler = server.scheduler
    scheduler.scheduler_config.disable_chunked_mm_input = True
    scheduler.max_num_encoder_input_tokens = 100
    scheduler.encoder_cache_manager = EncoderCacheManager(100)
    server.serve(text(514))
    server.serve(text(510) + text(40, seed=2))

    server.add(text(642, seed=3), mm_positions=[PlaceholderRange(offset, 40)])
    for _ in chunks:
        server.step()
    assert server.chunks == chunks


def test_a_prompt_skips_the_stop_at_its_end_while_added_points_cost_hits():
    server = Server("mamba", unit=16, prefix_cache_extra_share=0.3)
    chunks: list[int] = []
    for seed in [*range(2, 18)] * 3:
        server.serve(text(1152, seed) + text(48, len(chunks) + 100))
        chunks.append(server.chunks[-1])
    assert (chunks[0], chunks[-1]) == (16, 48)


@pytest.mark.parametrize("share", [0, 0.05])
def test_a_reply_that_has_no_place_leaves_only_spare_states(share):
    server = Server("mamba", unit=16, unit_blocks=True, prefix_cache_extra_share=share)
    request = server.add(text(260), max_tokens=100)
    while request.num_computed_tokens < 295:
        server.step()
    (state,) = server.pool.get_cached_block(request.block_hashes[17], [1]) or []
    assert state.is_spare == (share == 0)


def test_a_reset_forgets_what_was_learned():
    server = Server("mamba")
    server.serve(text(514))
    server.serve(text(510) + text(40, seed=2))
    assert server.manager.reset_prefix_cache()
    server.serve(text(514, seed=3))
    assert server.chunks == [512, 2]
