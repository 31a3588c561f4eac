"""Compiles the few of a release's own CPU kernels that the test models use.

Upstream's build takes cmake, oneDNN and every kernel. Most of its time goes on
parsing torch's headers for each file, so this one is a single translation unit.
"""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from kvpatch.errors import Unavailable
from kvpatch.files import cached
from kvpatch.pins import Pin
from rig import trees
from rig.bootstrap import step

HEAD_SIZES = [32, 64]
_LIBRARY = "_C.abi3.so"

# Files in csrc/cpu. An older release lacks some of them.
_SOURCES = (
    "cpu_attn",
    "cpu_isa",
    "mamba_cpu",
    "utils",
    "block_table",
    "input_batch",
    "sampling_kernels",
)
_FLAGS = (
    *("-std=gnu++20", "-O1", "-w", "-shared", "-s", "-fPIC", "-fopenmp"),
    *("-mavx2", "-mf16c", "-DNDEBUG", "-DPy_LIMITED_API=3"),
    *("-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DVLLM_STANDALONE_CPU_MRV2"),
    "-DTORCH_EXTENSION_NAME=_C",
)
# `ops.def("schema", &function);` or `ops.impl("name", device, &function);`
_BINDING = re.compile(r'ops\.(?:def|impl)\((?:"[^"]*"|[^;"])*?&(?:\w+::)*(\w+)\s*\);')


def build(pin: Pin) -> Path:
    """Return the pin's kernels, compiling them if they are not cached."""

    def write(folder: Path) -> None:
        compiler = _find_compiler()
        with step(f"compiling the CPU kernels of vLLM {pin.version} (about a minute)"):
            csrc = shutil.copytree(trees.stock(pin) / "csrc", folder.with_name("csrc"))
            folder.mkdir()
            _compile(compiler, _write_unit(csrc), folder / _LIBRARY)

    torch = importlib.metadata.version("torch")
    recipe = pin.sha256, torch, _SOURCES, _FLAGS, HEAD_SIZES
    return cached("kernels", pin.version, recipe, write) / _LIBRARY


def _find_compiler() -> str:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Unavailable("the kernels need Linux on x86-64")
    if "avx2" not in Path("/proc/cpuinfo").read_text().split():
        raise Unavailable("the kernels need a CPU with AVX2")
    name = os.environ.get("CXX", "g++")
    if compiler := shutil.which(name):
        return compiler
    raise Unavailable(f"{name} was not found: install g++ 12 or later, or set CXX")


def _write_unit(csrc: Path) -> Path:
    """Write one source file with the chosen kernels and only their bindings."""
    cpu = csrc / "cpu"
    generator = cpu / "generate_cpu_attn_dispatch.py"
    script = generator.read_text()
    for name, sizes in (("HEAD_DIMS_32", HEAD_SIZES), ("HEAD_DIMS_16", [])):
        script = re.sub(rf"(?m)^{name} = .*", f"{name} = {sizes}", script)
    generator.write_text(script)
    subprocess.run([sys.executable, generator], check=True, capture_output=True)

    sources = [path for name in _SOURCES if (path := cpu / f"{name}.cpp").exists()]
    code = "\n".join(path.read_text() for path in sources)
    defined = set(re.findall(r"(\w+)\(", code))
    bindings = _BINDING.sub(
        lambda binding: binding[0] if binding[1] in defined else "",
        (cpu / "torch_bindings.cpp").read_text(),
    )
    unit = cpu / "unit.cpp"
    unit.write_text("".join(f'#include "{path.name}"\n' for path in sources) + bindings)
    return unit


def _compile(compiler: str, unit: Path, output: Path) -> None:
    from torch.utils import cpp_extension as torch

    includes = unit.parents[1], *torch.include_paths(), sysconfig.get_paths()["include"]
    result = subprocess.run(
        [
            *(compiler, *_FLAGS, *(f"-I{folder}" for folder in includes)),
            *(str(unit), "-o", str(output), f"-L{torch.TORCH_LIB_PATH}"),
            *("-ltorch", "-ltorch_cpu", "-lc10"),
        ],
        capture_output=True,
        text=True,
    )
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        reason = "\n".join(errors[:5]) or f"exit status {result.returncode}"
        raise Unavailable(f"{compiler} failed: {reason}")
