"""Run probes on one vLLM, and answer as each one ends."""

import importlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

from kvpatch.check.probes import PROBES
from kvpatch.check.probes.registry import Result, describe
from kvpatch.side import use_vllm


def _use_scheduler(name: str) -> None:
    """Make it the class of every probe that doesn't need one of its own."""
    config = importlib.import_module("vllm.config").SchedulerConfig
    usual = config.get_scheduler_cls
    module, _, attribute = name.rpartition(".")
    try:
        chosen = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        sys.exit(f"can't import the scheduler class {name} ({describe(error)})")

    def get_scheduler_cls(self: Any) -> Any:
        return usual(self) if self.scheduler_cls else chosen

    config.get_scheduler_cls = get_scheduler_cls


def run(
    root: str, names: Collection[str], scheduler_cls: str | None
) -> Iterator[tuple[str, Result, str]]:
    use_vllm(root)
    try:
        importlib.import_module("vllm")
    except ImportError as error:
        sys.exit(describe(error))
    if scheduler_cls:
        _use_scheduler(scheduler_cls)
    for probe in PROBES:
        if probe.name not in names:
            continue
        try:
            present, detail = probe.run()
            result = Result.PRESENT if present else Result.ABSENT
        except Exception as error:
            result, detail = Result.UNKNOWN, describe(error)
        yield probe.name, result, detail
