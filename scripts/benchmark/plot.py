"""Recomputed tokens against pool size: a panel for each workload and layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from benchmark.hits import Row
from benchmark.sides import DENSE, NO_UNIT, PATCHED, STOCK

# Equal results are common, so the lines underneath are the wider ones.
_STYLES: dict[str, dict[str, Any]] = {
    STOCK: {"color": "#b0b0b0", "linewidth": 5},
    DENSE: {"color": "#e69f00", "linewidth": 2.5},
    NO_UNIT: {"color": "#000000", "linewidth": 1.2, "linestyle": ":"},
    PATCHED: {"color": "#0072b2", "linewidth": 1.5},
}


def draw(sweeps: Sequence[Sequence[Row]], title: str, path: Path) -> None:
    workloads = list(dict.fromkeys(rows[0].workload for rows in sweeps))
    layouts = list(dict.fromkeys(rows[0].layout for rows in sweeps))
    size = max(2.3 * len(workloads) + 0.5, 7), 1.6 * len(layouts) + 1.8
    figure = Figure(size, layout="constrained")
    grid = figure.add_gridspec(len(layouts), len(workloads))
    for rows in sweeps:
        place = layouts.index(rows[0].layout), workloads.index(rows[0].workload)
        _panel(figure.add_subplot(grid[place]), rows)
    lines, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, names, loc="outside upper center", ncols=4, title=title)
    figure.supxlabel("pool size, in blocks")
    figure.supylabel("tokens recomputed beyond the limit, per request")
    figure.savefig(path, dpi=90, metadata={"Software": None})


def _panel(axes: Any, rows: Sequence[Row]) -> None:
    blocks = [row.blocks for row in rows]
    for variant, style in _STYLES.items():
        excess = [row.excess(variant) for row in rows]
        marker = "o" if len(rows) == 1 else ""
        axes.plot(blocks, excess, label=variant, marker=marker, **style)
    axes.set_title(f"{rows[0].workload}, {rows[0].layout[:28]}", fontsize=9)
    axes.set_xscale("log")
    axes.set_yscale("symlog", linthresh=10, linscale=0.5)
    axes.set_ylim(0, 2 * max(10, *(row.excess(v) for row in rows for v in _STYLES)))
    axes.set_xticks(sorted({blocks[0], blocks[len(blocks) // 2], blocks[-1]}))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axis.set_minor_formatter(NullFormatter())
    axes.tick_params(labelsize=7)
    axes.grid(alpha=0.3)
