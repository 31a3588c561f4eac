"""A process that has imported the target's vLLM as stock, or as patched."""

import copyreg
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import TypeVar

from kvpatch.advise import gpu
from kvpatch.advise.job import Overlay
from kvpatch.errors import KvpatchError

T = TypeVar("T")
FORK = multiprocessing.get_context("fork")
# So that a side can raise one.
copyreg.pickle(KvpatchError, lambda error: (KvpatchError, (error.code, str(error))))


class _OverlayLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


class _OverlayFinder:
    """Imports `vllm` from `root`, with the overlay's files in place of those there."""

    def __init__(self, root: str, overlay: Overlay) -> None:
        self._root = root
        self._overlay = overlay

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            place = os.path.join(self._root, file)
            if file in self._overlay:
                loader = _OverlayLoader(name, place, self._overlay[file])
                return importlib.util.spec_from_file_location(
                    name, place, loader=loader
                )
            if name == "vllm":
                return importlib.util.spec_from_file_location(name, place)
        return None


def import_vllm(root: str, overlay: Overlay, device: str) -> None:
    """Make this process a side. What vLLM prints is dropped: errors come as such."""
    quiet = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(quiet, descriptor)
    sys.meta_path.insert(0, _OverlayFinder(root, overlay))
    sys.path.append(root)  # For its metadata.
    if device == "gpu":
        gpu.install()


class Side:
    """Make every side before any thread starts, as each is forked at once."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, FORK)
        self._pool.submit(int).result()

    def submit(self, function: Callable[..., T], *args: object) -> Future[T]:
        return self._pool.submit(function, *args)
