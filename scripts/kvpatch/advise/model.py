"""A model's layers, built by vLLM's own code from its config and `vllm serve`'s flags.

The weights are never read or allocated.
"""

import argparse
from contextlib import ExitStack
from typing import Any
from unittest import mock

from kvpatch.advise import gpu
from kvpatch.sim.capabilities import traits, vllm

DRAFTERS_WITH_NO_MODEL = ("ngram", "ngram_gpu", "suffix")


def make_config(args: argparse.Namespace) -> Any:
    engine_args = vllm("engine.arg_utils").AsyncEngineArgs.from_cli_args(args)
    engine_args.skip_tokenizer_init = True
    engine_args.distributed_executor_backend = "mp"
    engine_args.enforce_eager = True
    # One engine of one stage holds every layer, and talks to nobody.
    vars(engine_args).update(
        data_parallel_size=1,
        data_parallel_size_local=None,
        pipeline_parallel_size=1,
        nnodes=1,
        kv_events_config=None,
        kv_transfer_config=None,
        ec_transfer_config=None,
        kv_offloading_size=None,
        otlp_traces_endpoint=None,
        collect_detailed_traces=None,
        prefix_match_unit=None,
    )
    return engine_args.create_engine_config(
        vllm("usage.usage_lib").UsageContext.OPENAI_API_SERVER
    )


def build_layers(config: Any, on_gpu: bool) -> None:
    """Build the first rank's layers, which register themselves in `config`."""
    import torch

    class OnMeta(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if str(kwargs.get("device")).startswith(("cuda", "0")):
                kwargs["device"] = "meta"
            return function(*args, **kwargs)

    # How weights are stored has no bearing on the cache, and needs real kernels.
    config.quant_config = None
    if multimodal := config.model_config.multimodal_config:
        multimodal.language_model_only = True
    initialize = vllm("model_executor.model_loader.utils").initialize_model
    with ExitStack() as stack:
        stack.enter_context(vllm("config").set_current_vllm_config(config))
        _join_ranks(config)
        if on_gpu:
            stack.enter_context(gpu.streams())
        dtype = config.model_config.dtype
        stack.enter_context(vllm("utils.torch_utils").set_default_torch_dtype(dtype))
        stack.enter_context(torch.device("meta"))
        stack.enter_context(OnMeta())
        initialize(vllm_config=config, model_config=config.model_config)
        drafter = config.speculative_config
        if drafter and drafter.method not in DRAFTERS_WITH_NO_MODEL:
            layers = config.compilation_config.static_forward_context
            of_target = set(layers)
            prefix = "draft_model" if drafter.method == "draft_model" else ""
            initialize(config, prefix=prefix, model_config=drafter.draft_model_config)
            for name in layers.keys() - of_target:
                layers[name].is_draft_layer = True
        vllm("platforms").current_platform.update_block_size_for_backend(config)


def _join_ranks(config: Any) -> None:
    """Give vLLM process groups of the right sizes, with no process behind them."""
    state, parallel = vllm("distributed.parallel_state"), config.parallel_config
    tensor = parallel.tensor_parallel_size
    sizes = {
        "_WORLD": tensor,
        "_TP": tensor,
        "_PP": 1,
        "_DCP": parallel.decode_context_parallel_size,
        "_PCP": 1,
        "_DP": 1,
        "_EP": tensor,
    }
    for name, size in sizes.items():
        group = mock.MagicMock(world_size=size, rank=0, rank_in_group=0, local_rank=0)
        group.configure_mock(is_first_rank=True, is_last_rank=True)
        group.device_group.configure_mock(
            **{"size.return_value": size, "rank.return_value": 0}
        )
        group.device_communicator = None
        setattr(state, name, group)


def layer_caches(config: Any) -> dict[str, Any]:
    """Return what each layer asks of the KV cache, as a worker reports it."""
    worker = vllm("v1.worker.gpu.attn_utils")
    with vllm("config").set_current_vllm_config(config):
        if traits.layer_configs:
            layers = worker.get_kv_cache_layer_configs(config)
        else:
            vllm("v1.engine.core").register_all_kvcache_specs(config)
            layers = worker.get_kv_cache_spec(config)
        utils = vllm("v1.attention.backends.utils")
        if resolve := getattr(utils, "resolve_kv_cache_layout", None):
            layouts = utils.get_supported_kv_cache_layouts(backends(config))
            resolve(config, [[x.name for x in layouts]], list(layers.values()))
        return layers


def backends(config: Any) -> list[Any]:
    base = vllm("model_executor.layers.attention_layer_base").AttentionLayerBase
    layers = vllm("config").get_layers_from_vllm_config(config, base).values()
    return list(dict.fromkeys(layer.get_attn_backend() for layer in layers))
