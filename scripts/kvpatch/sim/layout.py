"""A KV-cache layout and engine settings, described without any release's API."""

from dataclasses import dataclass
from math import lcm
from typing import Literal

Kind = Literal["full", "mla", "swa", "dflash", "chunked", "mamba"]


@dataclass(frozen=True)
class Group:
    """One KV-cache group. `page` is in tokens, before DCP scaling."""

    kind: Kind
    page: int
    window: int = 0
    """The sliding window, or the chunk of chunked-local attention."""
    draft: bool = False
    """Holds an EAGLE or MTP drafter's KV, which depends on the next tokens."""
    head_size: int = 1
    """Tells otherwise equal groups apart, so that each is looked up alone."""


@dataclass(frozen=True)
class Layout:
    groups: tuple[Group, ...]
    unit: int | None = None
    """`--prefix-match-unit`."""
    retention: int | None = 0
    """The retention interval: 0 is sparse, None is dense."""
    num_blocks: int = 10_000
    """The pool, with its null block."""
    max_batched_tokens: int = 8192
    max_model_len: int = 1 << 17
    max_num_seqs: int = 64
    async_scheduling: bool = False
    priority: bool = False
    """Schedules by each request's priority instead of by arrival."""
    chunk_limit: int = 0
    """`--long-prefill-token-threshold`."""
    spec_tokens: int = 0
    lookahead: int = 0
    """Later tokens that a draft group's KV depends on: 1 for EAGLE, more for
    multi-module MTP."""
    dcp: int = 1
    """Shards the full-attention groups; the others are replicated."""
    mamba_checkpoints: bool = False
    """The Mamba backend exports a state from inside a prefill chunk."""
    shared_prefix_checkpoint: bool = False
    """`--enable-mamba-shared-prefix-checkpoint`."""
    kv_events: bool = False
    marks_draft_groups: bool = False
    """Some models mark their draft groups. Unmarked, every group takes the EAGLE
    drop."""
    eagle_drop: bool = False
    """A hit matches one unit or block more and drops it, instead of hashing the
    lookahead. It is a choice only where a release has both."""
    checkpoint_alignment: int = 1
    """An exported Mamba state lies a multiple of this from its chunk's start."""
    resume_policy: Literal["adaptive", "fixed"] = "adaptive"
    """`--prefix-cache-resume-policy`, where the tree has it."""
    prefix_caching: bool = True
    chunked_prefill: bool = True
    encoder_budget: int = 0
    """Image tokens that a step may encode, and that the encoder cache holds."""
    bidirectional_images: bool = False
    """An image's tokens attend to each other, so no chunk may end among them."""
    scheduler: Literal["plain", "diffusion", "prefix_lm"] = "plain"
    """The `Scheduler` subclass. A diffusion canvas is `spec_tokens` wide."""
    prefill_chunk_alignment: int = 1
    """Mamba's prefill chunks end on multiples of this, as with batch invariance."""
    mamba_block_size: int | None = None
    """`--mamba-block-size`. Any value but the unit keeps Mamba's `page` as its block,
    where the tree would lower that to the unit."""

    def span(self, group: Group) -> int:
        """Tokens that one block-table entry of `group` covers."""
        return group.page * (self.dcp if group.kind in ("full", "mla") else 1)

    @property
    def scheduler_block(self) -> int:
        return lcm(*map(self.span, self.groups))

    @property
    def has_mamba(self) -> bool:
        return any(group.kind == "mamba" for group in self.groups)


def hybrid(page: int, drafter: Kind = "swa", window: int = 2048) -> tuple[Group, ...]:
    """Full attention, Mamba and a sliding drafter, all with one page size."""
    return Group("full", page), Group("mamba", page), Group(drafter, page, window)
