"""Runs a pin's start-up planning, from layers to a working cache manager."""

import copy
import functools
import os
import tempfile
from dataclasses import dataclass
from typing import Any
from unittest import mock

from transformers import Lfm2Config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

# Up to 0.34.0 a spec's class is its policy. Later a layer pairs it with a manager.
_PAIRED = hasattr(specs, "ManagerConfig")
if _PAIRED:
    from vllm.v1.core import kv_cache_planning as planner
else:
    planner = utils

COMPRESSION = "tokens_per_state" if _PAIRED else "compress_ratio"
"""The name of the MLA field that says how many tokens share a state."""

# kind: the spec class that is also the policy, the manager, and its parameter.
_KINDS = {
    "full": ("FullAttentionSpec", "FullAttention", None),
    "mla": ("MLAAttentionSpec", "FullAttention", None),
    "hidden": ("HiddenStateCacheSpec", "FullAttention", None),
    "rswa": ("RSWASpec", "RSWA", "rswa_window"),
    "swa": ("SlidingWindowSpec", "SlidingWindow", "sliding_window"),
    "swa_mla": ("SlidingWindowMLASpec", "SlidingWindow", "sliding_window"),
    "chunked": (
        "ChunkedLocalAttentionSpec",
        "ChunkedLocalAttention",
        "attention_chunk_size",
    ),
    "mamba": ("MambaSpec", "Mamba", None),
}
if _PAIRED:
    _KINDS["dflash"] = ("", "DFlashSlidingWindow", "sliding_window")
    _KINDS["ring"] = ("", "CircularBuffer", None)
KINDS = tuple(_KINDS)


def spec_class(kind: str) -> Any:
    if not _PAIRED or kind in ("hidden", "mamba"):
        return getattr(specs, _KINDS[kind][0])
    return specs.MLAAttentionSpec if "mla" in kind else specs.AttentionSpec


def layer(kind: str, window: int = 128, draft: bool = False, **fields: Any) -> Any:
    """A layer as a worker reports it. `fields` are those of its spec."""
    _, manager, parameter = _KINDS[kind]
    policy: dict[str, Any] = {parameter: window} if parameter else {}
    if not _PAIRED:
        policy |= {"mamba_cache_mode": "align"} if kind == "mamba" else {}
        return spec_class(kind)(**fields | policy)
    policy |= {"enable_prefix_caching": True} if kind == "mamba" else {}
    config = getattr(managers, f"{manager}Manager").config(**policy)
    return specs.KVCacheLayerConfig(config, spec_class(kind)(**fields), is_draft=draft)


def spec_of(layer: Any) -> Any:
    return layer.spec if _PAIRED else layer


@functools.cache
def _base_config() -> Any:
    """A validated config of a conv-state hybrid with one KV head of 64."""
    utils.init_none_hash(sha256)
    with (
        tempfile.TemporaryDirectory() as model,
        mock.patch.object(type(current_platform), "check_and_update_config"),
    ):
        Lfm2Config(
            architectures=["Lfm2ForCausalLM"],
            layer_types=["conv", "full_attention"],
            num_hidden_layers=2,
            hidden_size=64,
            conv_dim=64,
            num_attention_heads=1,
            num_key_value_heads=1,
        ).save_pretrained(model)
        return EngineArgs(
            model,
            dtype="bfloat16",
            max_model_len=32768,
            skip_tokenizer_init=True,
            enable_prefix_caching=True,
        ).create_engine_config()


def config(
    hybrid: bool = True,
    packed: bool = False,
    dcp: int = 1,
    batch: int = 4096,
    interval: int | None = None,
    state_bytes: int = 128,
    **cache: Any,
) -> Any:
    """An engine config. `cache` holds fields of its `CacheConfig`."""
    result = copy.copy(_base_config())
    hf_config = copy.copy(result.model_config.hf_config)
    hf_config.conv_L_cache = state_bytes // 128 + 1
    changes = {
        "model_config": {"hf_config": hf_config},
        "parallel_config": {"decode_context_parallel_size": dcp},
        "scheduler_config": {
            "disable_hybrid_kv_cache_manager": not hybrid,
            "max_num_batched_tokens": batch,
        },
        "cache_config": {
            "block_size": 16,
            "kv_cache_layout": "BLHNC" if packed else "LBNHC",
            "prefix_cache_retention_interval": interval,
            **cache,
        },
    }
    for name, fields in changes.items():
        part = vars(result)[name] = copy.copy(getattr(result, name))
        vars(part).update(fields)
    return result


def retention(config: Any) -> Any:
    """A context in which a pin that reads the environment sees the interval."""
    interval = config.cache_config.prefix_cache_retention_interval
    variables = {"VLLM_PREFIX_CACHE_RETENTION_INTERVAL": str(interval)}
    return mock.patch.dict(os.environ, {} if interval is None else variables)


def group(config: Any, layers: dict[str, Any]) -> list[Any]:
    return planner.get_kv_cache_groups(config, layers)


def specs_in(group: Any) -> dict[str, Any]:
    """The spec that a worker uses for each layer of `group`."""
    if _PAIRED:
        return group.kv_cache_specs
    spec = group.kv_cache_spec
    per_layer = getattr(spec, "kv_cache_specs", {})
    return {name: per_layer.get(name, spec) for name in group.layer_names}


def pages(worker: Any, block: int) -> dict[str, tuple[int, int, int]]:
    """Where each layer keeps `block`: a buffer, its size and an offset in it."""
    found = {}
    for i, tensor in enumerate(worker.kv_cache_tensors):
        for j, name in enumerate(tensor.layers if _PAIRED else tensor.shared_by):
            stride = tensor.block_stride or tensor.size // worker.num_blocks
            start = tensor.offset + (j * tensor.layer_stride if _PAIRED else 0)
            buffer = 0 if tensor.block_stride else i
            found[name] = (buffer, tensor.size, start + block * stride)
    return found


@dataclass
class Plan:
    workers: list[Any]
    scheduler: Any
    scheduler_block: int
    hash_block: int
    capacity: int
    manager: Any

    def serve(self, length: int) -> int:
        """Prefill and finish a prompt of `length` tokens; return its hit."""
        hasher = utils.get_request_block_hasher(self.hash_block, sha256)
        request = Request(
            "0", list(range(length)), SamplingParams(), None, block_hasher=hasher
        )
        self.manager.new_step_starts()
        blocks, hit, *_ = self.manager.get_computed_blocks(request)
        assert self.manager.allocate_slots(request, length - hit, hit, blocks)
        self.manager.free(request)
        return hit


def plan(config: Any, stages: list[dict[str, Any]], memory: int = 1 << 30) -> Plan:
    """Plan the layers of each pipeline stage, as the engine core does."""
    cache = config.cache_config
    with retention(config):
        groups = [planner.get_global_kv_cache_groups(config, stages)] if _PAIRED else []
        memories = [memory] * len(stages)
        workers = planner.get_kv_cache_configs(config, stages, memories, *groups)
        scheduler = utils.generate_scheduler_kv_cache_config(workers)
        cache.block_size = min(
            (group if _PAIRED else group.kv_cache_spec).block_size
            for group in scheduler.kv_cache_groups
        )
        sizes = utils.resolve_kv_cache_block_sizes(scheduler, config)
        manager = KVCacheManager(
            scheduler,
            config.model_config.max_model_len,
            *sizes,
            enable_caching=cache.enable_prefix_caching,
            dcp_world_size=config.parallel_config.decode_context_parallel_size,
        )
    capacity, _ = utils.get_kv_cache_capacity(config, scheduler)
    return Plan(workers, scheduler, sizes[0], sizes[1], capacity, manager)
