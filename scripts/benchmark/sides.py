"""One process for each vLLM tree, and the configurations that are compared."""

import importlib
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvpatch import side
from kvpatch.errors import Exit, KvpatchError
from kvpatch.sim import Layout
from rig import environment

STOCK, DENSE, NO_UNIT, PATCHED = "stock", "stock-dense", "patched-no-unit", "patched"


class Side:
    """Runs this package's functions in a process that has imported one tree."""

    def __init__(self, name: str, tree: Path) -> None:
        self.name = name
        self.tree = tree
        self._process = side.Side()
        self._process.submit(environment.activate, tree).result()

    def submit(self, function: str, *args: Any) -> Future[Any]:
        """`function` is `module.name`: the parent can't import what imports vLLM."""
        return self._process.submit(_call, function, args)

    def call(self, function: str, *args: Any) -> Any:
        return self.submit(function, *args).result()

    def require(self, name: str, layout: Layout) -> None:
        """Stop with vLLM's own words if it would not start with `layout`."""
        if refusal := self.call("driver.refusal", layout):
            raise KvpatchError(Exit.USAGE, f"{self.name} refuses {name}: {refusal}")

    def close(self) -> None:
        self._process.close()


def _call(function: str, args: tuple[Any, ...]) -> Any:
    module, name = function.split(".")
    return getattr(importlib.import_module(f"benchmark.{module}"), name)(*args)


@dataclass(frozen=True)
class Sides:
    stock: Side
    patched: Side

    def variants(self, layout: Layout) -> dict[str, tuple[Side, Layout]]:
        """Stock has the unit too, unless it refuses it."""
        plain = replace(layout, unit=None)
        refused = layout.unit and self.stock.call("driver.refusal", layout)
        stock = plain if refused else layout
        return {
            STOCK: (self.stock, stock),
            DENSE: (self.stock, replace(stock, retention=None)),
            NO_UNIT: (self.patched, plain),
            PATCHED: (self.patched, layout),
        }
