"""A model and its flags as one vLLM would serve them. This runs in a side."""

import os
from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Any

from kvpatch.advise import gpu, model
from kvpatch.advise.choice import RETENTION_VARIABLE
from kvpatch.advise.description import Description
from kvpatch.advise.job import Model
from kvpatch.errors import KvpatchError, Unsupported, UsageError
from kvpatch.sim import Group, Layout, Simulator, min_blocks, startup, traits
from kvpatch.sim.capabilities import cache_utils, vllm
from kvpatch.sim.config import changed, make_config
from kvpatch.sim.connectors import cpu_offload
from kvpatch.sim.layers import groups_of, kind_of, specs_in
from kvpatch.traffic.flags import inspect_classes_here
from kvpatch.traffic.front_end import one_line

_ENDLESS_BYTES = 1 << 60
_ENDLESS_BLOCKS = 1 << 30
_NO_UNIT = 1 << 30
"""A --mamba-block-size that no unit equals, and so keeps Mamba's page."""
REFUSALS = ValueError, AssertionError, NotImplementedError
"""How vLLM declines to start."""


@dataclass(frozen=True)
class Shape:
    """What the study must know of a deployment."""

    layout: Layout
    block_bytes: int | None
    """On one device."""
    tokens_per_block: float
    """As vLLM's log counts the pool, which depends on `max_model_len`."""
    min_blocks: int
    blocks: int | None
    """The pool, where the flags or the description fix it."""
    has_resume_policy: bool
    notes: list[str]
    has_retention_flag: bool = True
    """Else the interval is an environment variable."""
    workers: int = 1
    """The devices, each with a pool of that many blocks."""
    tier_bytes: int = 0
    """Of `--kv-offloading-size`, where the replays can follow it."""
    length_limit: int | None = None
    """The layout's `max_model_len`, unless that is only a default."""

    def size_of(self, blocks: int) -> str:
        sizes = [f"{int(blocks * self.tokens_per_block):,} tokens"]
        if self.block_bytes:
            sizes.insert(0, f"{blocks * self.block_bytes / (1 << 30):,.2f} GiB")
        return f"{blocks:,} blocks ({', '.join(sizes)})"


def _unbuildable(what: Model, error: Exception) -> KvpatchError:
    return Unsupported(
        f"vLLM can't build {what.name} here ({one_line(error)}): start a "
        "patched server once, and give its log to `kvpatch advise --layout`"
    )


def _take_retention_variable() -> int | None:
    """Left in the environment, it would also reach the replays that are dense."""
    text = os.environ.pop(RETENTION_VARIABLE, None)
    try:
        return int(text) if text else None
    except ValueError:
        message = f"{RETENTION_VARIABLE} is {text!r}: give a whole number, or unset it"
        raise UsageError(message) from None


def _with_flags(described: Description, args: Namespace) -> Layout:
    changes: dict[str, Any] = {}
    default = 0 if traits.retention_setting else _take_retention_variable()
    if "retention" not in described.given:
        changes["retention"] = default
    for name in ("max_model_len", "mamba_block_size"):
        if (getattr(args, name) or 0) > 0:
            changes[name] = getattr(args, name)
    return replace(described.layout, **changes)


class Deployment:
    def __init__(self, what: Model, args: Namespace) -> None:
        self.args = args
        self.config: Any = None
        self._what = what
        if what.description:
            self.layout = _with_flags(what.description, args)
            return
        failures = inspect_classes_here()
        try:
            self.config = model.make_config(args)
        except Exception as error:
            if failures:
                raise _unbuildable(what, failures[0]) from None
            message = f"vLLM refuses {what.name} with these flags: {one_line(error)}"
            raise UsageError(message) from None
        try:
            model.build_layers(self.config, on_gpu=what.device == "gpu")
            self.layout = self._describe(self._plan(None).cache.kv_cache_groups)
        except Exception as error:
            raise _unbuildable(what, error) from None

    def _plan(self, unit: int | None) -> startup.Plan:
        """Plan afresh, since a layer's checkpoints and refusals depend on the unit.

        Mamba's block stays its page here: whether to lower it is for each replay.
        """
        base = self.config
        config = changed(
            base,
            model_config=changed(base.model_config),
            cache_config=changed(
                base.cache_config,
                prefix_match_unit=unit,
                num_gpu_blocks_override=None,
                requested_mamba_block_size=_NO_UNIT,
            ),
        )
        if not traits.retention_setting:
            config.cache_config.prefix_cache_retention_interval = None
        return startup.plan(config, [model.layer_caches(config)], _ENDLESS_BYTES)

    def _describe(self, planned: list[Any]) -> Layout:
        config = self.config
        cache, scheduler = config.cache_config, config.scheduler_config
        if traits.retention_setting:
            retention = cache.prefix_cache_retention_interval
        else:
            retention = _take_retention_variable()
        if traits.lookahead_hashes:
            lookahead = config.num_hash_lookahead_tokens
        else:
            drafter = config.speculative_config
            lookahead = int(bool(drafter and drafter.use_eagle()))
        groups = sorted(map(_group, planned), key=_full_attention_first)
        return Layout(
            tuple(groups),
            unit=self.args.prefix_match_unit,
            retention=retention,
            max_batched_tokens=scheduler.max_num_batched_tokens,
            max_model_len=config.model_config.max_model_len,
            max_num_seqs=scheduler.max_num_seqs,
            async_scheduling=bool(scheduler.async_scheduling),
            priority=scheduler.policy == "priority",
            chunk_limit=scheduler.long_prefill_token_threshold,
            chunked_prefill=scheduler.enable_chunked_prefill,
            prefix_caching=cache.enable_prefix_caching,
            spec_tokens=config.num_speculative_tokens,
            lookahead=lookahead,
            dcp=config.parallel_config.decode_context_parallel_size,
            shared_prefix_checkpoint=vars(cache).get(
                "enable_mamba_shared_prefix_checkpoint", False
            ),
            resume_policy=vars(cache).get("prefix_cache_resume_policy", "adaptive"),
            mamba_block_size=self.args.mamba_block_size,
        )

    def _groups(self, layout: Layout) -> list[Any] | None:
        return self.config and self._plan(layout.unit).cache.kv_cache_groups

    def simulator(self, layout: Layout, tier_blocks: int = 0) -> Simulator:
        """`layout` is this deployment's, with other settings. May raise REFUSALS.

        `tier_blocks` is the room that OffloadingConnector gets, in the pool's blocks.
        """
        tier = {}
        if tier_blocks and self.config:
            workers = self.args.tensor_parallel_size
            size = tier_blocks * self._block_bytes() * workers
            tier = cpu_offload(cpu_bytes_to_use=size)
        elif tier_blocks:
            tier = cpu_offload(tier_blocks)
        groups = self._groups(layout)
        if self._connector_keeps_page(layout, groups):
            layout = replace(layout, mamba_block_size=_NO_UNIT)
        simulator = Simulator(layout, groups=groups, base=self.config, **tier)
        if groups:
            built = tuple(map(_group, simulator.cache.kv_cache_groups))
            simulator.layout = replace(simulator.layout, groups=built)
        return simulator

    def _connector_keeps_page(self, layout: Layout, groups: list[Any] | None) -> bool:
        """The replays lack the user's own connector, but not this effect of it."""
        if not (traits.unit_blocks and self.args.kv_transfer_config):
            return False
        config = make_config(layout, self.config)
        config.kv_transfer_config = self.args.kv_transfer_config
        lower = vllm("v1.core.mamba_unit_blocks").lower_mamba_blocks
        try:
            return lower(config, groups or groups_of(layout)) is None
        except ImportError:  # Only vLLM's own connectors are known to do without.
            return True

    def _block_bytes(self) -> int:
        """On one rank, of all pipeline stages together."""
        return int(_ENDLESS_BYTES // self._plan(None).cache.num_blocks)

    def _tier_bytes(self, block_bytes: int | None) -> int:
        args = self.args
        is_native = args.kv_offloading_backend == "native"
        is_native &= not vllm("envs").VLLM_USE_SIMPLE_KV_OFFLOAD
        if not (is_native and block_bytes) or args.kv_transfer_config:
            return 0
        return int((args.kv_offloading_size or 0) * (1 << 30))

    def min_blocks(self, layout: Layout) -> int:
        return min_blocks(layout, self._groups(layout), self.config)

    def shape(self) -> Shape:
        if self.config and not _is_plain_decoder(self.config.model_config):
            raise Unsupported(
                "advise replays models that generate a token at a time, and not "
                "pooling, diffusion or encoder-decoder models"
            )
        layout = replace(self.layout, unit=None)
        small = self.simulator(replace(layout, num_blocks=2))
        endless = changed(small.cache, num_blocks=_ENDLESS_BLOCKS)
        tokens, _ = cache_utils().get_kv_cache_capacity(small.config, endless)
        given = self._what.description.given if self._what.description else {}
        block_bytes, blocks = given.get("block_bytes"), given.get("blocks")
        if self.config:
            block_bytes = self._block_bytes() // self.args.pipeline_parallel_size
        has_limit = self.config or "max_model_len" in given or self.args.max_model_len
        blocks = blocks or self.args.num_gpu_blocks_override
        if not blocks and block_bytes and self.args.kv_cache_memory_bytes:
            blocks = max(self.args.kv_cache_memory_bytes // block_bytes, 1)
        notes = self._assumptions() if self.config else []
        tier_bytes = self._tier_bytes(block_bytes)
        connects = self.args.kv_transfer_config or self.args.kv_offloading_size
        if connects and not tier_bytes:
            notes.append(
                "Hits from this KV connector are left out. Only vLLM's native "
                "--kv-offloading-size is followed, given the bytes of a block."
            )
        return Shape(
            self.layout,
            block_bytes,
            tokens / _ENDLESS_BLOCKS,
            self.min_blocks(layout),
            blocks,
            traits.resume_policy,
            notes,
            traits.retention_setting,
            self.args.tensor_parallel_size * self.args.pipeline_parallel_size,
            tier_bytes,
            self.layout.max_model_len if has_limit else None,
        )

    def _assumptions(self) -> list[str]:
        args = self.args
        device = f"an {gpu.NAME}" if self._what.device == "gpu" else "this CPU"
        backends = ", ".join(b.get_name() for b in model.backends(self.config))
        assumed = (
            f"Assumed: {device}, where vLLM picks {backends}. Another backend may "
            "have other block sizes; --layout with a patched server's log is exact."
        )
        notes = [assumed]
        if self.config.scheduler_config.scheduler_cls:
            notes.append("vLLM's plain scheduler stands in for this deployment's own.")
        if args.pipeline_parallel_size > 1:
            notes.append("The layers are taken to split evenly between the stages.")
        if args.data_parallel_size > 1:
            notes.append("All of the traffic goes to one data-parallel engine.")
        return notes


def _is_plain_decoder(config: Any) -> bool:
    special = config.is_encoder_decoder or getattr(config, "is_diffusion", False)
    return config.runner_type == "generate" and not special


def _full_attention_first(group: Group) -> tuple[bool, str]:
    return group.kind not in ("full", "mla"), group.kind


def _group(planned: Any) -> Group:
    spec = next(iter(specs_in(planned).values()))
    if traits.layer_configs:
        name, policy = planned.manager_cls.__name__, planned.manager_config.params
    else:
        name, policy = type(spec).__name__, spec
    kind, window = kind_of(name)
    if kind == "full" and "MLA" in type(spec).__name__:
        kind = "mla"
    named: Any = kind  # Any other manager goes by its class's name.
    return Group(named, spec.block_size, getattr(policy, window, 0))
