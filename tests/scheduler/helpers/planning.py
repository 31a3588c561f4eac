"""Start-up planning under a real model's config."""

import functools
import tempfile
from dataclasses import dataclass
from typing import Any
from unittest import mock

from transformers import Lfm2Config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

from kvpatch.sim import Layout, startup
from kvpatch.sim.config import changed, make_config
from kvpatch.sim.simulator import make_hasher, make_request


@functools.cache
def _base_config() -> Any:
    """A validated config of a conv-state hybrid with one KV head of 64."""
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
    layout = Layout(
        (), retention=interval, max_batched_tokens=batch, max_model_len=32768, dcp=dcp
    )
    result = make_config(layout, _base_config())
    result.model_config.hf_config = changed(
        result.model_config.hf_config, conv_L_cache=state_bytes // 128 + 1
    )
    result.scheduler_config.disable_hybrid_kv_cache_manager = not hybrid
    layout_name = "BLHNC" if packed else "LBNHC"
    settings = {"block_size": 16, "kv_cache_layout": layout_name} | cache
    vars(result.cache_config).update(settings)
    return result


def pages(worker: Any, block: int) -> dict[str, tuple[int, int, int]]:
    """Where each layer keeps `block`: a buffer, its size and an offset in it."""
    found = {}
    for i, tensor in enumerate(worker.kv_cache_tensors):
        strided = hasattr(tensor, "layers")
        for j, name in enumerate(tensor.layers if strided else tensor.shared_by):
            stride = tensor.block_stride or tensor.size // worker.num_blocks
            start = tensor.offset + (j * tensor.layer_stride if strided else 0)
            buffer = 0 if tensor.block_stride else i
            found[name] = (buffer, tensor.size, start + block * stride)
    return found


@dataclass
class Plan:
    workers: list[Any]
    scheduler: Any
    scheduler_block: int
    hasher: Any
    capacity: int
    manager: Any

    def serve(self, length: int) -> int:
        """Prefill and finish a prompt of `length` tokens; return its hit."""
        request = make_request("0", range(length), self.hasher)
        self.manager.new_step_starts()
        blocks, hit, *_ = self.manager.get_computed_blocks(request)
        assert self.manager.allocate_slots(request, length - hit, hit, blocks)
        self.manager.free(request)
        return hit


def plan(config: Any, stages: list[dict[str, Any]], memory: int = 1 << 30) -> Plan:
    """Plan the layers of each pipeline stage, as the engine core does."""
    made = startup.plan(config, stages, memory)
    scheduler = startup.make_scheduler(made)
    return Plan(
        made.workers,
        made.cache,
        made.scheduler_block,
        make_hasher(scheduler),
        get_kv_cache_capacity(config, made.cache)[0],
        scheduler.kv_cache_manager,
    )
