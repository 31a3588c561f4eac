"""One process for each vLLM tree, and the configurations that are compared."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import kvpatch.side
from kvpatch.errors import Exit, KvpatchError
from kvpatch.sim import Layout, Simulator, min_blocks
from rig import environment, overlay

STOCK, STOCK_UNIT = "stock", "stock-unit"
NO_UNIT, PATCHED = "patched-no-unit", "patched"
VARIANTS = STOCK, STOCK_UNIT, NO_UNIT, PATCHED

T = TypeVar("T")


class Side:
    """Runs functions in a process that has imported one tree."""

    def __init__(self, tree: Path) -> None:
        self.tree = tree
        self._process = kvpatch.side.Side()
        self.call(environment.activate, tree)

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        return self._process.submit(function, *args)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self.submit(function, *args).result()

    def close(self) -> None:
        self._process.close()


def _refusal(layout: Layout) -> str | None:
    """Why vLLM would not start with `layout`, if it would not."""
    try:
        Simulator(layout)
    except (ValueError, AssertionError, NotImplementedError) as error:
        return str(error) or repr(error)
    overlay.assert_tree()
    return None


@dataclass(frozen=True)
class Sides:
    stock: Side
    patched: Side

    def require(self, name: str, layout: Layout) -> None:
        """Stop with vLLM's own words if a side would not start with `layout`."""
        for variant, (side, own) in self._both(layout).items():
            if refusal := side.call(_refusal, own):
                raise KvpatchError(Exit.USAGE, f"{variant} refuses {name}: {refusal}")

    def variants(self, layout: Layout) -> dict[str, tuple[Side, Layout]]:
        """Each side without the unit and with it, unless stock refuses that."""
        plain = replace(layout, unit=None)
        found = {STOCK: (self.stock, plain)}
        if layout.unit and not self.stock.call(_refusal, layout):
            found[STOCK_UNIT] = self.stock, layout
        if layout.unit:
            found[NO_UNIT] = self.patched, plain
        return found | {PATCHED: (self.patched, layout)}

    def smallest_pool(self, layout: Layout) -> int:
        """The least that starts, the null block, and a block a group: stock can stall
        without those."""
        both = self._both(layout).values()
        least = max(side.call(min_blocks, own) for side, own in both)
        return least + 1 + len(layout.groups)

    def _both(self, layout: Layout) -> dict[str, tuple[Side, Layout]]:
        plain = replace(layout, unit=None)
        return {STOCK: (self.stock, plain), PATCHED: (self.patched, layout)}
