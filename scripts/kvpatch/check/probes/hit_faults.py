"""Faults in prefix-cache lookups and in the steps that follow them."""

from typing import Any

from kvpatch.check.probes.registry import Seen, crash, fault, require
from kvpatch.check.probes.subject import DENSE, OTHER, Subject, full, mamba, sliding
from kvpatch.series import Severity
from kvpatch.sim import Group, Stalled, traits
from kvpatch.sim.capabilities import managers


@fault("same-step-page-copy", needs="CACHING PARTIAL", incidental="MAMBA")
def same_step_copy() -> Seen:
    """A request copies a page that the same step has yet to write: wrong KV."""
    engine = Subject(full(816), mamba(816), unit=16, retention=0)
    engine.run(range(6001))
    require(engine.lookup(range(9000)) > 0, "a cached prefix gives no hit")
    for _ in range(2):
        engine.add(range(9000))
    copies = engine.step().kv_cache_block_copies or []
    chained = {copy[0] for copy in copies} & {copy[1] for copy in copies}
    seen = f"{len(chained)} of {len(copies)} copies read another's result"
    return bool(chained), seen


@fault("kv-outermost-copy", needs="CACHING PARTIAL")
def copy_assumes_block_major() -> Seen:
    """The copy for a partial hit moves other blocks' bytes if a backend keeps K and
    V outermost: wrong KV."""
    import torch
    from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
    from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

    def copies(shape: tuple[int, ...], block_dim: int) -> bool:
        cache = torch.arange(48.0).view(shape)
        expected = cache.clone()
        expected.select(block_dim, 4).copy_(cache.select(block_dim, 1))
        copy_kv_cache_blocks_inplace([cache], 6, [KVCacheBlockCopy(1, 4)])
        return torch.equal(cache, expected)

    require(copies((6, 2, 4), 0), "a block-major cache is not copied")
    if not traits.kv_outermost:
        return False, "backends do not choose the cache's shape in this vLLM"
    right = copies((2, 6, 4), 1)
    return not right, f"the copy is {'right' if right else 'wrong'}"


@fault("mamba-split-grid", needs="CACHING MAMBA", incidental="WINDOW PARTIAL")
def mamba_wrong_state() -> Seen:
    """Beside a group of smaller pages, Mamba caches a state under the wrong
    position: wrong KV."""
    engine = Subject(full(3584), mamba(3584), sliding(64, 2048), retention=DENSE)
    engine.run(range(11_950))
    # A state exists only where a forward pass ended.
    hits = {engine.lookup([*range(shared), OTHER]) for shared in range(0, 11_950, 3584)}
    wrong = sorted(hits - engine.chunk_ends - {0})
    return bool(wrong), f"hits at {sorted(hits)}, states at {sorted(engine.chunk_ends)}"


@fault("mamba-split-grid", needs="CACHING MAMBA PARTIAL", severity=Severity.LOST_HITS)
def mamba_lost_hit() -> Seen:
    """With pages of two sizes, Mamba keeps no state where every group can hit."""
    engine = Subject(full(16), mamba(32))
    engine.run(range(90))
    hit = engine.lookup([*range(64), *[OTHER] * 8])
    sound = hit in engine.chunk_ends
    return hit < 64 or not sound, f"64 shared tokens hit {hit * sound} valid ones"


@fault("mamba-stale-state", needs="CACHING MAMBA OVERLAP", incidental="PARTIAL")
def mamba_stale_key_async() -> Seen:
    """With async scheduling, a Mamba state that decode has advanced is cached as
    the prompt's: wrong KV."""
    stale, hits = [], []
    for length in (40, 41):
        engine = Subject(full(32), mamba(32), unit=4, async_scheduling=True)
        request = engine.add(range(length), max_tokens=8)
        for _ in range(6):
            engine.step()
            running = engine.blocks(request, 1)[-1]
            if running.block_hash and request.num_computed_tokens > length:
                stale.append(request.num_computed_tokens)
        hits.append(engine.lookup(range(60)))
    require(40 in hits, "a cached prompt gives no partial hit")
    return bool(stale), f"decode steps whose state was cached: {stale or 'none'}"


@fault("mamba-stale-state", needs="CACHING MAMBA DEEP_MTP", incidental="PARTIAL")
def mamba_stale_key_mtp() -> Seen:
    """With multi-module MTP, a chunk that ends just past a checkpoint has its Mamba
    state cached as the checkpoint's: wrong KV."""
    keys, wrong = set(), set()
    for end in range(40, 48):
        engine = Subject(
            full(32), mamba(32), unit=4, retention=DENSE, lookahead=3, eagle_drop=True
        )
        engine.prefill(range(47), [32, end - 32])
        lookup = engine.manager.coordinator.find_longest_cache_hit_per_group
        key = lookup(engine.request(range(60)).block_hashes, 59)[1][1]
        keys.add(key)
        if key not in (0, 32, end):
            wrong.add(f"the state at {end} is cached as {key}")
    require(any(keys), "no state is cached")
    return bool(wrong), min(wrong, default="each state is cached at its own position")


@fault("eagle-drop-recheck", needs="CACHING WINDOW DRAFT_KV", incidental="MAMBA")
def eagle_window_unverified() -> Seen:
    """When Mamba lowers a hit, a drafter's window resumes without the EAGLE drop:
    wrong draft KV."""
    if not traits.eagle_drop:
        return False, "this vLLM has no EAGLE drop"
    layers = full(4), sliding(4, 4), mamba(4)
    engine = Subject(*layers, retention=DENSE, lookahead=1, eagle_drop=True)
    tables = engine.prefill(range(25), [8, 17])
    require(engine.lookup(range(25)) == 8, "the hit is not at the Mamba state")
    # Only the next page shows which token the drafter's KV at 7 has seen.
    engine.evict(tables[1][2:3])
    hit = engine.lookup(range(25))
    return hit > 0, f"without the page that proves it, the hit is {hit}"


@fault("window-hit-reach", needs="CACHING WINDOW DEEP_MTP", severity=Severity.LOST_HITS)
def window_hit_too_short() -> Seen:
    """With multi-module MTP, a hit lacks a page that the manager retains below the
    window for a repeated prefill."""
    layers = full(16), sliding(16, 33)
    engine = Subject(*layers, retention=DENSE, lookahead=3)
    engine.run(range(150))
    blocks, hit, _ = engine.manager.get_computed_blocks(engine.request(range(150)))
    require(hit > 64, "a resent prompt gives no hit")
    if engine.layout.eagle_drop:
        return False, "the EAGLE drop keeps a repeated prefill above the hit"
    first = 16 * sum(block.is_null for block in blocks.blocks[1])
    needed = hit - 2 - 32
    seen = f"a hit of {hit} needs token {needed} and holds from {first}"
    return first > needed, seen


def _resend_finds_a_state(length: int, least: int, **options: Any) -> Seen:
    engine = Subject(full(32), mamba(32), unit=4, retention=DENSE, **options)
    engine.run(range(length))
    require(len(engine.chunk_ends) > 1, "the prefill was not split for Mamba")
    hit = engine.lookup(range(length))
    return hit < least, f"{length} tokens resent with unit 4 hit {hit}"


@fault("partial-hit-checkpoints", needs="CACHING MAMBA", incidental="PARTIAL")
def resend_misses_state() -> Seen:
    """A resent prompt whose length is a multiple of the unit finds no Mamba state
    near its end."""
    return _resend_finds_a_state(88, least=84)


@fault("partial-hit-checkpoints", needs="CACHING MAMBA DRAFT_KV", incidental="PARTIAL")
def eagle_resend_misses_state() -> Seen:
    """With EAGLE, no resent prompt finds a Mamba state near its end."""
    return _resend_finds_a_state(90, least=84, lookahead=1, eagle_drop=True)


@fault("truncate-full-groups", needs="CACHING TWO_FULL", incidental="MAMBA")
def untruncated_full_group() -> Seen:
    """A second full-attention group keeps blocks past the hit, and the request
    writes into them: wrong KV."""
    engine = Subject(full(16), full(16, head_size=2), mamba(16))
    tables = engine.prefill(range(100), [96])
    engine.evict(tables[2][-1:])
    blocks, hit, _ = engine.manager.get_computed_blocks(engine.request(range(100)))
    held = [16 * len(group) for group in blocks.blocks[:2]]
    return max(held) > hit, f"a hit of {hit} tokens came with blocks for {held}"


@fault("multi-group-hits", needs="CACHING TWO_FULL PARTIAL", incidental="MAMBA")
def order_dependent_hit() -> Seen:
    """With two full-attention groups, the hit depends on their order."""
    hits = []
    for pages in ((16, 64), (64, 16)):
        engine = Subject(*map(full, pages), mamba(32), unit=16, retention=DENSE)
        tables = engine.prefill(range(65), [32, 32])
        engine.evict(tables[pages.index(16)][2:])
        hits.append(engine.lookup(range(100)))
    return hits[0] != hits[1], f"the two orders hit {hits[0]} and {hits[1]} tokens"


@fault("partial-hit-events", needs="CACHING PARTIAL EVENTS", incidental="MAMBA")
def partial_hit_events() -> Seen:
    """A full KV-event report of a partial hit crashes, or names blocks that are
    not cached."""
    engine = Subject(full(32), mamba(32), unit=16, kv_events=True)
    engine.prefill(range(49), [48])

    def announced() -> set[tuple[int, bytes]]:
        events = engine.manager.take_events()
        return {(e.group_idx, key) for e in events for key in e.block_hashes}

    stored, request = announced(), engine.request(range(49))
    require(bool(stored), "caching a prompt gives no event")
    request.kv_cache_report_mode = "full"
    with crash(IndexError, AssertionError):
        engine.manager.get_computed_blocks(request)
        false = announced() - stored
        return bool(false), f"{len(false)} reported blocks were never stored"


@fault("partial-hit-stall", needs="CACHING PARTIAL", incidental="MAMBA")
def partial_hit_stall() -> None:
    """A request that fits the pool cold waits forever once its prefix is cached."""
    engine = Subject(full(16), mamba(16), unit=4, num_blocks=6)
    engine.prefill(range(41), [32, 8])
    with crash(Stalled):
        engine.run(range(41))


@fault("prompt-end-lookahead", needs="MAMBA DEEP_MTP", incidental="PARTIAL")
def lookahead_stall() -> None:
    """With multi-module MTP, a prompt that ends just past a page never finishes."""
    engine = Subject(full(32), mamba(32), unit=4, lookahead=3)
    engine.run(range(24))
    with crash(Stalled, IndexError):
        engine.run(range(1000, 1065))


@fault("prompt-end-lookahead", needs="MAMBA BATCH_INVARIANCE")
def aligned_chunk_stall() -> Seen | None:
    """With batch invariance, a Mamba prompt that ends one token past a block never
    finishes."""
    if not traits.aligned_prefill_chunks:
        return False, "this vLLM does not align prefill chunks"
    engine = Subject(
        full(128),
        mamba(128),
        mamba_checkpoints=True,
        prefill_chunk_alignment=16,
        max_batched_tokens=1024,
    )
    with crash(Stalled):
        engine.run(range(1025))
    return None


@fault(
    "exported-state-grid",
    needs="CACHING MAMBA DENSE_RETENTION",
    incidental="WINDOW PARTIAL",
)
def export_off_grid() -> Seen:
    """Under dense retention, Mamba exports a state where no hit can end, beside a
    group with larger blocks."""
    if not hasattr(managers().MambaManager, "_select_prefill_checkpoint"):
        return False, "this vLLM does not choose among states to export"
    groups = full(32), mamba(32), sliding(64, 64)
    engine = Subject(*groups, mamba_checkpoints=True, retention=DENSE)
    engine.run(range(250))
    hit = engine.lookup(range(250))
    return hit < 192, f"a resend hits {hit} of 192 tokens"


@fault("chunked-local-block-size", needs="CHUNKED")
def chunked_local_assert() -> None:
    """Chunked-local attention beside larger pages asserts on the first request."""
    with crash(refusal=ValueError):
        engine = Subject(full(64), Group("chunked", 32, 8192))
    with crash(AssertionError):
        engine.lookup(range(100))


@fault("retention-check-needs-caching", needs="NO_CACHING", incidental="WINDOW")
def retention_without_caching() -> None:
    """The retention interval can stop start-up even with prefix caching off."""
    Subject(full(816), sliding(816, 2048), prefix_caching=False)
    with crash(ValueError):
        Subject(full(816), sliding(816, 2048), prefix_caching=False, retention=4096)
