"""Run probes on one vLLM, writing a JSON line as each one ends."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from kvpatch.check.probes import PROBES
from kvpatch.check.probes.registry import Result, describe

SCHEDULER_VARIABLE = "KVPATCH_SCHEDULER_CLS"


def _import_vllm(root: Path) -> None:
    """Import the vLLM in `root`, whichever others are installed."""
    package = root / "vllm" / "__init__.py"
    spec = importlib.util.spec_from_file_location("vllm", package)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(root))  # For its metadata.
    sys.modules["vllm"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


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


def main(root: str, report: str, *names: str) -> None:
    _import_vllm(Path(root))
    if scheduler_cls := os.environ.get(SCHEDULER_VARIABLE):
        _use_scheduler(scheduler_cls)
    with open(report, "w") as out:
        for probe in PROBES:
            if probe.name not in names:
                continue
            try:
                present, detail = probe.run()
                result = Result.PRESENT if present else Result.ABSENT
            except Exception as error:
                result, detail = Result.UNKNOWN, describe(error)
            print(json.dumps([probe.name, result.value, detail]), file=out, flush=True)
