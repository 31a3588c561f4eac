"""Keep the import names of 0.1.0, for the modules that moved or were replaced."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

_FOLDERS = {
    "installer": "checkout install outcome record survey swap",
    "maintainer": "rebase releases work",
    "prober": "check",
}
NEW_NAMES = {
    f"kvpatch.{module}": f"kvpatch.{folder}.{module}"
    for folder, modules in _FOLDERS.items()
    for module in modules.split()
} | {
    "kvpatch.probes.config": "kvpatch.compat.config",
    "kvpatch.probes.engine": "kvpatch.compat.engine",
    "kvpatch.probes.layers": "kvpatch.compat.layers",
    "kvpatch.sandbox": "kvpatch.compat.sandbox",
}


class MovedModules(MetaPathFinder, Loader):
    """Imports an old name as the very module that has the new one."""

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin=__file__) if name in NEW_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(NEW_NAMES[module.__name__])

    def get_code(self, name: str) -> CodeType:
        """Return what `python -m` runs."""
        run = f"import runpy; runpy.run_module({NEW_NAMES[name]!r}, None, '__main__')"
        return compile(run, __file__, "exec")
