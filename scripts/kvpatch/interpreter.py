"""Start one of this package's functions in vLLM's interpreter."""

from pathlib import Path

# That interpreter gets our package alone, never the folder around it, which may
# hold another vLLM or other versions of its dependencies. Importing vLLM makes many
# objects and little garbage, so rarer collections save a fifth of its time.
_BOOTSTRAP = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import gc, importlib.util
gc.set_threshold(200_000)
package, module, function, *arguments = sys.argv[1:]
spec = importlib.util.spec_from_file_location("kvpatch", package)
sys.modules["kvpatch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["kvpatch"])
getattr(importlib.import_module(module), function)(*arguments)
gc.freeze()
"""
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
}


def command(python: str, function: str, *arguments: str | Path) -> list[str | Path]:
    """`function` is a dotted name. It gets the arguments as strings."""
    package = Path(__file__).with_name("__init__.py")
    return [python, "-c", _BOOTSTRAP, package, *function.rsplit(".", 1), *arguments]
