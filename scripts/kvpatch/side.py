"""A process that has imported one vLLM, so that several can be compared in a run."""

import functools
import importlib.util
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Overlay = Mapping[str, bytes | None]
"""Source files that stand in for a tree's, by path from its root. None hides one."""
FORK = multiprocessing.get_context("fork")
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
PROCESSES = min(CORES, 8)
_LIBRARIES = (
    *("torch._dynamo", "torch._inductor.compile_fx", "openai", "fastapi"),
    *("transformers.modeling_utils", "transformers.processing_utils"),
)
_work: list[Callable[[], Any]]


def preload(*more: str) -> None:
    """Import what is most of the cost of importing vLLM, for forks to share."""
    for name in (*_LIBRARIES, *more):
        with suppress(ImportError):  # A miss costs only time.
            importlib.import_module(name)


class Side(ProcessPoolExecutor):
    """Runs functions one after another. The first should choose its vLLM.

    It is forked at once, so make every side before any thread starts. Where this
    process has imported a vLLM of its own, it is a new interpreter instead.
    """

    def __init__(self) -> None:
        start = multiprocessing.get_context("spawn") if "vllm" in sys.modules else FORK
        super().__init__(1, start, _settle)
        self.pid = self.call(os.getpid)

    def call(self, function: Callable[..., R], *args: Any) -> R:
        return self.submit(function, *args).result()

    def close(self) -> None:
        """End the process, even in the middle of a function. Waits for its forks."""
        for child in multiprocessing.active_children():
            if child.pid == self.pid:
                child.kill()
        if jobs := self._call_queue:  # type: ignore[attr-defined]
            jobs.cancel_join_thread()  # Nobody will read what is left of them.
        # Wait for its threads: a later fork must not inherit a lock that they hold.
        self.shutdown(cancel_futures=True)

    def __exit__(self, *exception: object) -> None:
        self.close()


def _settle() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent closes its sides.
    logging.disable(logging.WARNING)  # vLLM reports each missing optional module.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def map_in_forks(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The forks inherit the function and the items. Only the results are pickled."""
    global _work
    _work = [functools.partial(function, item) for item in items]
    with ProcessPoolExecutor(min(len(items), PROCESSES) or 1, FORK) as forks:
        return list(forks.map(_do, range(len(items))))


def _do(index: int) -> Any:
    return _work[index]()


def use_vllm(root: str, overlay: Overlay | None = None) -> None:
    """Make this process import the vLLM in `root`, whichever others are installed."""
    overlay = overlay or {}
    for file, source in overlay.items():
        if source is None:
            module = file.removesuffix(".py").removesuffix("/__init__")
            sys.modules[module.replace("/", ".")] = None  # type: ignore[assignment]
    sys.meta_path.insert(0, _OverlayFinder(root, overlay))
    sys.path.append(root)  # For its metadata.


class SourceLoader(SourceFileLoader):
    """Gives a module other source than its file has."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


class _OverlayFinder:
    def __init__(self, root: str, overlay: Overlay) -> None:
        self._root = root
        self._overlay = overlay

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            place = os.path.join(self._root, file)
            if (source := self._overlay.get(file)) is not None:
                loader = SourceLoader(name, place, source)
                return importlib.util.spec_from_file_location(
                    name, place, loader=loader
                )
            if name == "vllm":
                return importlib.util.spec_from_file_location(name, place)
        return None
