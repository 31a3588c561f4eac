"""Hits that upstream's engine tests pin, replayed without their GPU and weights."""

import pytest
from shadow_engine import ShadowEngine, image, reply, text

from kvpatch.sim import Group, Layout
from kvpatch.sim.connectors import cpu_offload

# The figures are those of the newest release, which alone has this patch.
pytestmark = pytest.mark.patch("hit-metrics")

BLOCK = 544
HYBRID = (Group("full", BLOCK), Group("mamba", BLOCK))
GEMMA = (Group("full", 16), Group("swa", 16, 512))
IMAGE = text(100) + image(256) + text(12, seed=1)
LONG = text(1285)

# The upstream test: a layout, a prompt, the prompt after it, and that one's hit.
CASES = {
    "test_correctness_sliding_window": (Layout(GEMMA), text(17), text(17), 16),
    "test_cpu_linear_attn_chunked_prefix": (Layout(HYBRID), text(816), text(816), 544),
    "test_replayssm_decode": (
        Layout(HYBRID, unit=16),
        LONG,
        LONG[:1280] + text(1, seed=1),
        1280,
    ),
    "test_mori_token_e2e": (Layout(HYBRID, unit=16), text(1128), text(1128), 1120),
    "test_kimi_linear_context_parallel": (
        Layout((Group("mla", 256), Group("mamba", 256)), dcp=2, max_batched_tokens=256),
        text(257),
        text(256) + text(2, seed=1),
        256,
    ),
    "test_mm_prefix_lm": (
        Layout(
            (Group("full", 128), Group("swa", 128, 4096)),
            max_batched_tokens=512,
            encoder_budget=512,
            bidirectional_images=True,
        ),
        IMAGE,
        IMAGE,
        256,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_second_prompt_hits(name):
    layout, first, second, hit = CASES[name]
    engine = ShadowEngine(layout)
    engine.serve(first)
    assert engine.serve(second) == hit


def test_hybrid_chunked_prefill_hits_the_block_that_the_reply_ends():
    engine = ShadowEngine(Layout(HYBRID, spec_tokens=2, lookahead=1))
    prompt = text(2 * BLOCK - 180)
    engine.serve(prompt, max_tokens=288)
    assert engine.serve(prompt + reply(prompt, 288) + text(15, seed=1)) == 2 * BLOCK


def test_qwen3_5_mtp_hits_the_last_safe_block_beside_a_connector():
    layout = Layout(HYBRID, spec_tokens=1, lookahead=1)
    engine = ShadowEngine(layout, **cpu_offload(64))
    engine.serve(text(2 * BLOCK + 1), max_tokens=32)
    assert engine.serve(text(2 * BLOCK + 1)) == 2 * BLOCK
