"""What vLLM's GPU kernels need to run under Triton's interpreter."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter


def install() -> None:
    from vllm import _custom_ops

    if not isinstance(tl.sum, interpreter.InterpretedFunction):
        raise RuntimeError(
            "Triton was imported before environment.preload() was called"
        )
    _type_comparisons()
    _skip_repeated_work()
    # DFlash calls these two directly. The CPU's rms_norm takes no weight per layer.
    _custom_ops.rms_norm = _rms_norm
    _custom_ops.rotary_embedding = _rotary_embedding


def _type_comparisons() -> None:
    """Triton 3.9.0 gives a comparison its operands' type, which breaks masks."""
    builder: Any = interpreter.InterpreterBuilder
    binary_op = builder.binary_op

    def typed(*args: Any) -> Any:
        result = binary_op(*args)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    builder.binary_op = typed


def _skip_repeated_work() -> None:
    """Halve the interpreter's time. No result changes."""
    # Each integer operation is done twice, for a check that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a kernel or a helper turns triton.language over to the
    # interpreter, and each launch turns it back. Nothing here is ever compiled.
    patch_lang = interpreter._patch_lang
    patched_for: set[str] = set()

    def patch_for_good(function: Any) -> Any:
        if function.__module__ not in patched_for:
            patched_for.add(function.__module__)
            patch_lang(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_for_good


def _rms_norm(out: Any, x: Any, weight: Any, epsilon: float) -> None:
    """`weight` is a vector, or has one for each index of x's first dimension."""
    size = x.shape[-1]
    weight = weight.view(-1, *[1] * (x.dim() - 2), size)
    out.copy_(torch.rms_norm(x, [size], eps=epsilon) * weight)


def _rotary_embedding(
    positions: Any, query: Any, key: None, head_size: int, cache: Any, is_neox: bool
) -> None:
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    rotated, _ = RotaryEmbedding.forward_static(
        positions, query, key, head_size, cache.shape[-1], cache, is_neox
    )
    query.copy_(rotated)
