"""The configurations that are compared, each on its side."""

from dataclasses import dataclass, replace

from kvpatch.errors import UsageError
from kvpatch.side import Side
from kvpatch.sim import Layout, Simulator, min_blocks
from rig import overlay

STOCK, STOCK_UNIT = "stock", "stock-unit"
NO_UNIT, PATCHED = "patched-no-unit", "patched"
VARIANTS = STOCK, STOCK_UNIT, NO_UNIT, PATCHED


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
        for variant, (side, own) in self.variants(layout).items():
            if refusal := side.call(_refusal, own):
                raise UsageError(f"{variant} refuses {name}: {refusal}")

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
        stock = self.stock.call(min_blocks, replace(layout, unit=None))
        least = max(stock, self.patched.call(min_blocks, layout))
        return least + 1 + len(layout.groups)
