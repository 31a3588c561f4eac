"""What a valid start-up plan is, whatever the pin."""

import dataclasses
import itertools

import planning

from kvpatch.sim.layers import compression_field, spec_of, specs_in

RESIZED = {"block_size", "page_size_padded"}
# Where the spec carries the policy, a group of full-attention layers records the
# window or the flag that any one of them has.
SHARED = {
    "sliding_window",
    "attention_chunk_size",
    "non_causal",
    "non_causal_multi_token_decode",
}
# Planning sets this from the speculative config, and promotion drops it.
DERIVED = {"extra_retained_tokens"}


def check_fields(before, after):
    for field in dataclasses.fields(before):
        value = getattr(before, field.name)
        if field.name in RESIZED | DERIVED or (field.name in SHARED and not value):
            continue
        assert getattr(after, field.name) == value, f"{field.name} changed"
    assert hasattr(after, "alignment") == hasattr(before, "alignment"), "MLA changed"


def check_page(before, after):
    content = dataclasses.replace(after, page_size_padded=None).page_size_bytes
    assert after.page_size_bytes >= max(content, 1)
    assert after.block_size % getattr(after, compression_field(), 1) == 0
    if alignment := getattr(after, "alignment", None):
        assert after.page_size_bytes % alignment == 0
        if after.block_size != before.block_size:
            assert after.page_size_bytes - after.real_page_size_bytes < alignment


def check_placement(worker):
    """Only pages of one block ID in different groups may share bytes."""
    spans = []
    for block in {0, 1, 2, worker.num_blocks - 1}:
        pages = planning.pages(worker, block)
        for index, group in enumerate(worker.kv_cache_groups):
            for name, spec in specs_in(group).items():
                buffer, size, start = pages[name]
                end = start + spec.page_size_bytes
                assert end <= size, f"{name} ends outside its buffer"
                spans.append((buffer, start, end, block, index))
    spans.sort()
    for i, (buffer, _, end, block, index) in enumerate(spans):
        for other in itertools.islice(spans, i + 1, None):
            if other[:2] >= (buffer, end):
                break
            assert other[3] == block and other[4] != index, "pages overlap"


def check_plan(stages, plan):
    for layers, worker in zip(stages, plan.workers, strict=True):
        groups = [specs_in(group) for group in worker.kv_cache_groups]
        assert sorted(name for group in groups for name in group) == sorted(layers)
        for group in groups:
            assert len({spec.block_size for spec in group.values()}) <= 1
            for name, spec in group.items():
                check_fields(spec_of(layers[name]), spec)
                check_page(spec_of(layers[name]), spec)
        check_placement(worker)
        assert worker.needs_kv_cache_zeroing == plan.scheduler.needs_kv_cache_zeroing
