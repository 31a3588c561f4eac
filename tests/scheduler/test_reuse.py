"""Reuse of replies, near a prompt's end, of system prompts, and up to a branch."""

from dataclasses import replace

import pytest
from shadow_engine import STOP_TOKENS, ShadowEngine, text

from kvpatch.sim import Group, Layout, hybrid, traits

GEMMA3 = Group("full", 128), Group("swa", 128, 1024)
GEMMA4 = Group("full", 32), Group("swa", 16, 1024)
ODD_WINDOW = Group("full", 128), Group("swa", 128, 200)
DEFAULT_RETENTION = traits.default_retention


def flush_spare_pages(engine):
    """What a tight pool does between two turns: only the LRU tier survives."""
    spare = [b for b in engine.pool.blocks if getattr(b, "is_spare", False)]
    engine.pool.evict_blocks({block.block_id for block in spare})


@pytest.mark.patch("resume-points")
@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("unit", [None, 16])
@pytest.mark.parametrize("groups", [GEMMA3, GEMMA4, ODD_WINDOW])
def test_next_turn_reuses_the_reply_in_a_tight_pool(groups, unit, async_scheduling):
    layout = Layout(groups, unit, num_blocks=1000, async_scheduling=async_scheduling)
    engine = ShadowEngine(layout)
    chat = []
    for turn, reply in enumerate((141, 127, 157, 130, 1)):
        hit, longer = engine.chat(chat + text(301, seed=turn), reply)
        assert len(chat) - hit <= (unit or layout.scheduler_block)
        flush_spare_pages(engine)
        chat = longer


@pytest.mark.patch("resume-points")
def test_reply_is_reused_when_drafts_jump_past_its_last_page_end():
    layout = Layout((Group("full", 64), Group("swa", 32, 32)), spec_tokens=3)
    for seed in range(20):
        engine = ShadowEngine(layout, seed=seed)
        _, chat = engine.chat(text(301, seed), 75)
        flush_spare_pages(engine)
        assert engine.serve(chat + text(30, seed=99)) == 320


@pytest.mark.patch("resume-points")
@pytest.mark.parametrize("drafter", ["swa", "dflash"])
def test_mamba_chat_resumes_at_the_replys_last_page_or_the_prompts_end(drafter):
    engine = ShadowEngine(Layout(hybrid(128, drafter, 200), 16, spec_tokens=2))
    chat, prompt = [], []
    for turn, reply in enumerate((200, 20, 250, 1)):
        hit, longer = engine.chat(chat + text(150, seed=turn), reply)
        assert hit >= max(len(prompt) - 16, (len(chat) - 1) // 128 * 128)
        flush_spare_pages(engine)
        chat, prompt = longer, longer[:-reply]


@pytest.mark.parametrize("replaced", [6, 64])
@pytest.mark.parametrize("groups", [GEMMA4, GEMMA3, hybrid(128), hybrid(128, "dflash")])
def test_follow_up_that_replaces_the_last_tokens_keeps_its_prefix(groups, replaced):
    """vLLM issue 57610, with no unit and in a tight pool."""
    layout = Layout(groups, num_blocks=1000, max_model_len=8192)
    engine = ShadowEngine(layout)
    engine.fill_pool()
    engine.serve(text(8000, seed=2))  # The LRU has now begun to evict.
    shared = 4100 - replaced
    if layout.has_mamba:  # A state costs a step, so it waits for one such miss.
        engine.serve(text(4100, seed=3))
        engine.serve(text(shared, seed=3) + text(replaced, seed=4))
    engine.serve(text(4100))
    flush_spare_pages(engine)
    hit = engine.serve(text(shared) + text(replaced, seed=1))
    page = layout.scheduler_block
    dropped = page * engine.layout.eagle_drop
    assert hit == shared - shared % page - dropped


@pytest.mark.parametrize("unit", [None, 16])
def test_a_system_prompt_hits_from_the_second_request(unit):
    engine = ShadowEngine(Layout(GEMMA3, unit, retention=DEFAULT_RETENTION))
    system = [*text(2999), min(STOP_TOKENS)]
    prompts = (system + text(2000, seed=i) for i in range(1, 12))
    hits = [engine.serve(prompt, stops_early=True) for prompt in prompts]
    assert hits == [0] + [3000 - 3000 % (unit or 128)] * 10


def test_spare_pages_never_displace_a_checkpoint():
    """The pool holds both prompts' checkpoints, but not all their windows."""
    layout = Layout((GEMMA3[0], *[ODD_WINDOW[1]] * 3), max_batched_tokens=256)
    engine = ShadowEngine(replace(layout, num_blocks=2 * 32 + 40))
    assert [engine.serve(text(4090, seed)) for seed in (1, 2, 1, 2)] == [
        0,
        0,
        3968,
        3968,
    ]


def test_a_finer_unit_adds_no_keys_or_events_to_a_page():
    def counts(unit):
        engine = ShadowEngine(Layout(GEMMA3, unit, kv_events=True))
        engine.add(text(5000))
        engine.scheduler.schedule()
        events = engine.manager.take_events()
        keys = len(engine.pool.cached_block_hash_to_block)
        return keys, sum(len(event.block_hashes) for event in events)

    assert counts(2) == counts(4)
    # In each group: the full blocks, and a key for a resend, an extension and slack.
    assert max(counts(2)) <= 2 * (5000 // 128 + 3)


QWEN = Layout((Group("full", 1056), *[Group("mamba", 1056)] * 3), 16)


@pytest.mark.patch("resume-points")
def test_beside_mamba_a_short_shared_prefix_hits_from_the_third_request():
    """vLLM PR 46384. A server's first such prefix takes one more, as evidence."""
    engine = ShadowEngine(QWEN)
    hits = [
        [engine.serve(text(560, system) + text(1386, seed=i)) for i in range(1, 6)]
        for system in (10, 11)
    ]
    assert hits == [[0, 0, 0, 560, 560], [0, 0, 560, 560, 560]]


@pytest.mark.patch("resume-points")
def test_beside_mamba_each_turn_hits_near_the_tokens_that_it_drops():
    """Qwen3 issue 1826: the template drops the last prompt's final four tokens. The
    first turn whose tip that spoils is the evidence for a further stop."""
    engine, prompt, lost = ShadowEngine(QWEN), text(1200), {}
    engine.serve(prompt, max_tokens=8)
    for turn in range(1, 33):
        branch = len(prompt) - 4
        prompt = prompt[:branch] + text(301, seed=turn)
        lost[turn] = branch - engine.serve(prompt, max_tokens=8)
    assert [turn for turn, n in lost.items() if n > 64 + QWEN.unit] == [3]
