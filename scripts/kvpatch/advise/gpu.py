"""An H100 that exists only on paper, so that vLLM's CUDA code picks the backends.

Nothing is computed: tensors have no storage, and compiled kernels are absent.
"""

import importlib.metadata
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from kvpatch.sim.capabilities import vllm

NAME = "NVIDIA H100 80GB HBM3"
CAPABILITY = 9, 0
_MEMORY = 80 << 30
_MULTIPROCESSORS = 132
_COMPILED = r"vllm\.(_\w*C(_\w+)?|vllm_flash_attn\._vllm_fa\d_C)"
# A source tree or a CPU's environment may lack these, and no cache depends on them.
_OPTIONAL = r"vllm\.third_party\.flashmla\.\w+|torchvision(\..+)?"


class _StandIns:
    """Imports each module whose name matches as one that has every attribute."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        loader: Any = self
        matches = re.fullmatch(self._pattern, name)
        return ModuleSpec(name, loader, is_package=True) if matches else None

    def create_module(self, spec: ModuleSpec) -> Any:
        return mock.MagicMock(__path__=[])

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    """Make it vLLM's platform. Call this before vLLM has looked for one."""
    import torch
    from transformers.utils import is_torchvision_available

    # transformers remembers its answer, and so never turns to a stand-in by choice.
    is_torchvision_available()
    sys.meta_path[:] = [_StandIns(_COMPILED), *sys.meta_path, _StandIns(_OPTIONAL)]
    _invent_kernels()
    capability = vllm("platforms.interface").DeviceCapability(*CAPABILITY)
    answers = {
        "get_device_capability": capability,
        "get_device_name": NAME,
        "get_device_total_memory": _MEMORY,
        "num_compute_units": _MULTIPROCESSORS,
        "device_count": 1 << 10,
        "is_fully_connected": True,
        "is_pin_memory_available": False,
        "is_integrated_gpu": False,
        "current_device": "meta",
    }
    methods = {name: staticmethod(_always(value)) for name, value in answers.items()}
    base = vllm("platforms.cuda").CudaPlatformBase
    vllm("platforms")._current_platform = type("PaperGpu", (base,), methods)()

    properties = SimpleNamespace(
        name=NAME,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        total_memory=_MEMORY,
        multi_processor_count=_MULTIPROCESSORS,
    )
    torch.cuda.get_device_properties = _always(properties)
    torch.cuda.current_device = torch.accelerator.current_device_index = _always(0)
    _load_triton()


def _load_triton() -> None:
    """vLLM turns Triton off in a CPU build, and in a tree that is not installed."""
    real = importlib.metadata.version
    with mock.patch(
        "importlib.metadata.version", lambda name: "0" if name == "vllm" else real(name)
    ):
        utils = vllm("triton_utils")
    if not utils.HAS_TRITON:  # On an H100, Mamba's kernels read their configs.
        utils.triton.Config = mock.MagicMock()


def _always(value: Any) -> Any:
    return lambda *args, **kwargs: value


def _invent_kernels() -> None:
    """Let vLLM's code name any of its kernels, as it does while it is imported."""
    import torch

    namespace: Any = type(torch.ops._C)
    find, register = namespace.__getattr__, torch.library.register_fake

    def find_or_invent(self: Any, name: str) -> Any:
        if self.name.endswith("_C") and not name.startswith("__"):
            return mock.MagicMock(return_value=False)
        return find(self, name)

    def register_if_real(op: Any, *args: Any, **kwargs: Any) -> Any:
        if "_C::" in str(op):
            return lambda function: function
        return register(op, *args, **kwargs)

    namespace.__getattr__ = find_or_invent
    torch.library.register_fake = register_if_real


@contextmanager
def streams() -> Iterator[None]:
    """Let a layer make the streams and events that it would run on."""
    import torch

    fakes = {"Stream": mock.MagicMock(), "Event": mock.MagicMock()}
    with mock.patch.multiple(torch, **fakes), mock.patch.multiple(torch.cuda, **fakes):
        yield
