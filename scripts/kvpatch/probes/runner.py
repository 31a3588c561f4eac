"""Run probes on one vLLM, writing a JSON line as each one ends."""

import importlib.util
import json
import sys
from pathlib import Path

from kvpatch.probes import PROBES
from kvpatch.probes.registry import Result, describe


def _import_vllm(root: Path) -> None:
    """Import the vLLM in `root`, whichever others are installed."""
    package = root / "vllm" / "__init__.py"
    spec = importlib.util.spec_from_file_location("vllm", package)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(root))  # For its metadata.
    sys.modules["vllm"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def main(root: str, report: str, *names: str) -> None:
    _import_vllm(Path(root))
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
