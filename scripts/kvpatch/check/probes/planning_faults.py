"""Faults in turning a model's layers into KV-cache groups at start-up.

A plan may always be refused with a ValueError, unless the probe says otherwise.
"""

import inspect
from types import SimpleNamespace
from typing import Any
from unittest import mock

from kvpatch.check.probes.registry import Seen, crash, fault, require
from kvpatch.sim import Layout, Simulator, startup
from kvpatch.sim.capabilities import has_field, interface, planner, vllm
from kvpatch.sim.config import make_config
from kvpatch.sim.layers import compression_field, layer, spec_class, spec_of, specs_in
from kvpatch.sim.startup import scheduler_cache

_DEEPSEEK: dict[str, Any] = {
    "head_size": 512,
    "alignment": 576,
    "state_content_bytes": 584,
    "model_version": "deepseek_v4",
    "dtype": "uint8",
}


def attention(kind: str, page: int, window: int, **fields: Any) -> Any:
    import torch

    fields = {"num_kv_heads": 1, "head_size": 64, "dtype": "bfloat16", **fields}
    fields["dtype"] = getattr(torch, fields["dtype"])
    if "tokens_per_state" in fields:
        fields[compression_field()] = fields.pop("tokens_per_state")
    return layer(kind, window, block_size=page, **fields)


def full(page: int, *, mla: bool = False, **fields: Any) -> Any:
    return attention("mla" if mla else "full", page, 0, **fields)


def sliding(page: int, window: int, *, mla: bool = False, **fields: Any) -> Any:
    return attention("swa_mla" if mla else "swa", page, window, **fields)


def fp8() -> dict[str, Any]:
    """Return the fields of a quantized layer."""
    return {"dtype": "uint8", "kv_quant_mode": interface().KVQuantMode.FP8_PER_TENSOR}


def plan(
    layers: dict[str, Any], *, hybrid: bool = True, layout: str = "LBNHC"
) -> list[Any]:
    """Return the groups that start-up would make of `layers`."""
    config = make_config(Layout((), max_model_len=1 << 15))
    config.scheduler_config.disable_hybrid_kv_cache_manager = not hybrid
    config.cache_config.kv_cache_layout = layout
    return planner().get_kv_cache_groups(config, dict(layers))


def _changed_fields(one: Any) -> Seen:
    """Plan two equal layers, and see whether their spec survives."""
    before = spec_of(one)
    after = specs_in(*plan({"a": one, "b": one}))["a"]
    lost = [k for k, v in vars(before).items() if getattr(after, k, None) != v]
    return bool(lost), f"fields changed: {', '.join(lost) or 'none'}"


def _can_plan(**options: Any) -> None:
    """Make sure that a later refusal is of the layers, not of the probe's config."""
    layers = {"full": full(16), "sliding": sliding(16, 128)}
    require(set(specs_in(*plan(layers, **options))) == set(layers), "no plain plan")


def _lost_layers(layers: dict[str, Any]) -> Seen:
    _can_plan(layout="BLHNC")
    with crash(AssertionError, StopIteration, refusal=ValueError):
        lost = set(layers) - set(specs_in(*plan(layers, layout="BLHNC")))
        return bool(lost), f"{len(lost)} of {len(layers)} layers are in no group"


@fault("spec-merge-fields", needs="MLA WINDOW QUANTIZED")
def merge_drops_quant_mode() -> Seen:
    """Merging sliding-window MLA layers drops kv_quant_mode."""
    fields: dict[str, Any] = _DEEPSEEK | fp8() | {"cache_dtype_str": "fp8_ds_mla"}
    return _changed_fields(sliding(64, 128, mla=True, **fields))


@fault("spec-merge-fields", needs="MLA")
def merge_drops_mla_fields() -> Seen:
    """Merging MLA layers drops fields such as the page alignment."""
    return _changed_fields(full(64, mla=True, head_size=512, alignment=576))


@fault("scheduler-spec-fields", needs="QUANTIZED")
def scheduler_skips_zeroing() -> Seen:
    """The scheduler's config forgets that a group mixes precisions, so new blocks
    are not zeroed."""
    groups = plan({"quantized": full(16, **fp8()), "skipped": full(16)})
    workers = interface().KVCacheConfig(10, [], groups)
    require(workers.has_mixed_precision_kv_cache, "the workers see one precision")
    if "needs_kv_cache_zeroing" in vars(workers):  # Planning has set it by now.
        workers.needs_kv_cache_zeroing = True
    zeroes = scheduler_cache([workers]).needs_kv_cache_zeroing
    return not zeroes, f"the scheduler has needs_kv_cache_zeroing={zeroes}"


@fault("safe-promotion", needs="WINDOW DRAFT_KV", incidental="NO_HYBRID_MANAGER")
def promote_two_windows() -> None:
    """Without the hybrid manager, a drafter with another window stops start-up."""
    _can_plan(hybrid=False)
    layers = {
        "sliding": sliding(16, 128),
        "full": full(16),
        "draft": sliding(16, 2048, head_size=128),
    }
    with crash(ValueError, AssertionError):
        plan(layers, hybrid=False)


@fault("safe-promotion", needs="MLA WINDOW", incidental="NO_HYBRID_MANAGER")
def promote_empty_page() -> Seen:
    """Promotion gives a compressed layer a page of zero bytes, or crashes on it."""
    _can_plan(hybrid=False)
    layers = {
        "full": full(64, mla=True),
        "sliding": sliding(256, 512, mla=True, tokens_per_state=128),
    }
    errors = (AssertionError, TypeError, ZeroDivisionError)
    with crash(*errors, refusal=ValueError):
        size = specs_in(*plan(layers, hybrid=False))["sliding"].page_size_bytes
        return size == 0, f"the promoted page has {size} bytes"


@fault("safe-page-unification", needs="QUANTIZED", incidental="WINDOW")
def stale_page_padding() -> Seen:
    """--kv-cache-dtype fp8 with skipped layers asserts on gpt-oss and Gemma-3."""
    _can_plan()
    layers = {
        "skipped sliding": sliding(16, 128, page_size_padded=4096),
        "skipped full": full(32),
        "quantized": full(32, **fp8()),
    }
    with crash(AssertionError, ValueError):
        specs = specs_in(*plan(layers)).values()
        short = [s for s in specs if s.page_size_bytes < s.real_page_size_bytes]
        return bool(short), f"{len(short)} pages are smaller than their content"


@fault("safe-page-unification", needs="CHUNKED", incidental="WINDOW")
def unified_block_splits_chunk() -> Seen:
    """Unifying page sizes gives Llama-4 a block that doesn't divide its attention
    chunk."""
    _can_plan()
    layers = {"local": attention("chunked", 16, 8192), "full": full(16, num_kv_heads=3)}
    with crash(AssertionError, refusal=NotImplementedError):
        block = specs_in(*plan(layers))["local"].block_size
        return 8192 % block != 0, f"chunks of 8192 get blocks of {block}"


@fault("primary-dtype-page", needs="QUANTIZED")
def page_sized_by_first_layer() -> Seen:
    """The quantized page is sized by the first layer's backend, though that layer is
    skipped from quantization, so up to half of the cache is padding."""
    platform = vllm("platforms.interface").Platform
    layer_cls = vllm("model_executor.layers.attention").Attention
    layers = {}
    for dtype in ("auto", "fp8"):
        layers[dtype] = module = layer_cls.__new__(layer_cls)
        backend = SimpleNamespace(is_ssm=lambda: False, dtype=dtype)
        vars(module).update(kv_cache_dtype=dtype, attn_backend=backend)
    config = SimpleNamespace(
        cache_config=SimpleNamespace(cache_dtype="fp8"),
        compilation_config=SimpleNamespace(static_forward_context=layers),
    )
    if hasattr(platform, "_find_non_ssm_backends"):
        first = platform._find_non_ssm_backends(config)[0].dtype
    else:
        first = platform._find_non_ssm_backend(config).dtype
    return first != "fp8", f"an fp8 page is sized by the {first} layer's backend"


@fault("overlapping-pages", needs="HYBRID OWN_STRIDE", incidental="WINDOW")
def overlaid_strides() -> Seen:
    """Layers with equal pages but unequal block strides share bytes across blocks."""
    if not has_field(spec_class("full"), "block_stride_alignment"):
        return False, "this vLLM's layers have no stride of their own"
    layers = {"full": full(16, block_stride_alignment=656), "sliding": sliding(16, 128)}
    config = make_config(Layout((), max_model_len=1024))
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    with crash(refusal=ValueError):
        tensors = startup.plan(config, [layers], 1 << 24).workers[0].kv_cache_tensors
        strides = sorted({tensor.block_stride for tensor in tensors})
        return len(strides) > 1, f"one region has block strides of {strides}"


@fault("group-every-layer", needs="DRAFT_KV", incidental="WINDOW")
def packed_layers_lost() -> Seen:
    """In a packed layout, a sliding drafter leaves layers in no group."""
    layers = {f"target{i}": full(16) if i % 2 else sliding(16, 128) for i in range(24)}
    drafter = {f"draft{i}": sliding(16, 128, head_size=128) for i in range(2)}
    return _lost_layers(layers | drafter)


@fault("group-every-layer", needs="MLA DRAFT_KV", incidental="WINDOW")
def deepseek_drafter_lost() -> Seen:
    """Beside DeepSeek-V4's layers, a GQA drafter lands in no group."""
    fields: dict[str, Any] = {"mla": True, **_DEEPSEEK}
    return _lost_layers(
        {
            "sliding": sliding(64, 128, **fields),
            "c4": full(256, tokens_per_state=4, **fields),
            "c128": full(256, tokens_per_state=128, **fields),
            "draft": full(256, num_kv_heads=8, head_size=128),
        }
    )


@fault("refuse-invalid-plans", needs="MLA", incidental="WINDOW")
def invalid_page_accepted() -> Seen:
    """A block too small for one compressed state is planned, or asserts, instead
    of being refused."""
    _can_plan()
    layers = {"bad": full(64, mla=True, tokens_per_state=128)}
    with crash(AssertionError, ZeroDivisionError, refusal=ValueError):
        size = specs_in(*plan(layers))["bad"].page_size_bytes
        return size == 0, f"the planned page has {size} bytes"


def _serve_chunked_local(page: int, dcp: int = 1) -> None:
    """Start a model with full attention and chunks of 256, and serve a prompt."""
    layers = {"full": full(page), "local": attention("chunked", page, 256)}
    layout = Layout((), dcp=dcp, retention=None, max_model_len=1024)
    config = make_config(layout)
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    groups = planner().get_kv_cache_groups(config, layers)
    Simulator(layout, groups=groups).serve(range(600))


@fault("chunked-local-refusal", needs="CHUNKED")
def chunk_not_multiple_of_block() -> Seen:
    """A block size that doesn't divide Llama-4's attention chunk is not refused, and
    the attention backend asserts."""
    split = vllm("v1.attention.backends.utils").make_local_attention_virtual_batches
    if "assert attn_chunk_size % block_size == 0" not in inspect.getsource(split):
        return False, "the backend does not assert that blocks divide a chunk"
    # Only the metadata builder knows the kernel's block size.
    layers = vllm("model_executor.layers.attention.chunked_local_attention")
    backend = vllm("v1.attention.backends.cpu_attn").CPUAttentionBackend
    builder = layers.create_chunked_local_attention_backend(backend, 256)
    spec = spec_of(attention("chunked", 96, 256))
    with (
        mock.patch.object(backend.get_builder_cls(), "__init__", lambda *_, **__: None),
        crash(refusal=ValueError),
    ):
        builder.get_builder_cls()(spec, ["local"], None, None)
        return True, "blocks of 96 start with chunks of 256"


@fault("chunked-local-refusal", needs="CHUNKED DCP")
def chunked_local_with_dcp() -> None:
    """Chunked-local attention with DCP asserts instead of being refused."""
    _serve_chunked_local(16)
    with crash(AssertionError, refusal=ValueError):
        _serve_chunked_local(16, dcp=2)
