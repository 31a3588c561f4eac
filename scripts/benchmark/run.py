"""One run of the benchmark, from its options to its files."""

import argparse
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmark import (
    cost,
    hit_tables,
    hits,
    layouts,
    lookup,
    plot,
    pool,
    report,
    traces,
    ttft,
    workloads,
)
from benchmark.inputs import BadInput
from benchmark.sides import PATCHED, STOCK, Side, Sides
from kvpatch.errors import Exit, KvpatchError
from kvpatch.files import replace_file
from kvpatch.pins import Pin, get_pin
from kvpatch.sim import Layout
from rig import kernels, preload, trees
from rig.paths import ROOT, cache_dir

DOCS = ROOT / "docs"
PLOT = "benchmark.png"


def run(args: argparse.Namespace) -> int:
    pin = trees.pin_of(args.tree) if args.tree and not args.pin else get_pin(args.pin)
    # The user's files are read first: a fault in them costs no import of vLLM.
    dense = pin.version in layouts.DENSE_BY_DEFAULT
    chosen = layouts.load_all(args.layout or layouts.BUILT_IN, dense)
    sweeps = _sweeps(args, chosen) if "hits" in args.part else []
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"--out {args.out}", error.strerror) from None

    results: dict[str, Any] = {"vllm": pin.version, "machine": report.machine()}
    results |= {"full_pool": args.full_pool, "layouts": chosen}
    tables: list[report.Table] = []
    print(f"vLLM {pin.version} on {results['machine']}")

    def record(part: str, rows: Sequence[Any], new: Sequence[report.Table]) -> None:
        results[part] = rows
        if args.full_pool and part in ("hits", "cost"):
            new = [_of_full_pool(table) for table in new]
        tables.extend(new)
        for table in new:
            print(f"\n{table.markdown()}", flush=True)
        report.write(args.out, results, tables)

    with _sides(args, pin) as sides:
        for name, layout in chosen.items():
            sides.stock.require(name, replace(layout, unit=None))
            sides.patched.require(name, layout)
        if "hits" in args.part:
            cache = None if args.no_cache else cache_dir() / "bench" / pin.sha256[:16]
            found = list(_counted(hits.measure(sides, sweeps, cache), len(sweeps)))
            rows = [row for sweep in found for row in sweep]
            record("hits", rows, hit_tables.tables(found, args.every_pool))
            plot.draw(found, f"vLLM {pin.version}", args.out / PLOT)
        if "pool" in args.part:
            traffic = [workloads.synthetic(name) for name in _synthetic(args)]
            sizes = pool.measure(sides, chosen, traffic)
            needed = list(_counted(sizes, len(traffic) * len(chosen)))
            record("pool", needed, [pool.table(needed)])
        if "cost" in args.part:
            names = _synthetic(args, cost.WORKLOADS)
            costs = cost.measure(sides, chosen, names, args.repeats, args.full_pool)
            spent = list(_counted(costs, len(names) * len(chosen)))
            record("cost", spent, cost.tables(spent))
        if "lookup" in args.part:
            groups = _counted(lookup.measure(sides, chosen), len(chosen))
            times = [row for group in groups for row in group]
            record("lookup", times, [lookup.table(times)])
    if "ttft" in args.part:
        paths = sides.stock.tree, sides.patched.tree, _kernels(pin)
        groups = _counted(ttft.measure(*paths, args.repeats), len(ttft.MODELS))
        times = [row for group in groups for row in group]
        record("ttft", times, [ttft.table(times)])
    print(f"\nThe results are in {args.out}")
    if args.update_docs:
        _update_docs(args, pin, tables)
    return int(args.check and any(row.below_stock for row in results["hits"]))


def _of_full_pool(table: report.Table) -> report.Table:
    caption = f"The pool starts full. {table.caption}"
    return replace(table, name=f"{table.name}-full", caption=caption)


def _synthetic(
    args: argparse.Namespace, default: Iterable[str] = workloads.SYNTHETIC
) -> list[str]:
    return [name for name in dict.fromkeys(args.workload or default) if name != "trace"]


def _sweeps(args: argparse.Namespace, chosen: dict[str, Layout]) -> list[hits.Sweep]:
    pools = args.blocks or args.pools
    sweeps = [
        hits.Sweep(workload, name, layout, pools, args.full_pool)
        for workload in map(workloads.synthetic, _synthetic(args))
        for name, layout in chosen.items()
    ]
    if args.trace:
        trace = traces.load(
            args.trace,
            args.trace_reply,
            args.trace_block,
            args.trace_lines,
            args.trace_tail,
        )
        print(
            f"{args.trace.name}: {len(trace.workload.calls):,} requests from "
            f"{trace.sessions:,} lines; a follow-up replaces {trace.tail} tokens"
        )
        sweeps += [
            hits.Sweep(trace.workload, name, chosen[name], pools, args.full_pool)
            for name in (chosen if args.layout else layouts.FOR_TRACES)
        ]
    return sweeps


@contextmanager
def _sides(args: argparse.Namespace, pin: Pin) -> Iterator[Sides]:
    tree = args.tree.resolve() if args.tree else trees.patched(pin)
    preload.libraries()
    with (
        closing(Side(STOCK, trees.stock(pin))) as stock,
        closing(Side(PATCHED, tree)) as patched,
    ):
        yield Sides(stock, patched)


def _kernels(pin: Pin) -> Path:
    try:
        return kernels.build(pin)
    except kernels.KernelsUnavailable as reason:
        message = f"the part `ttft` can't run here: {reason}"
        raise KvpatchError(Exit.ENVIRONMENT, message) from None


def _counted(items: Iterator[Any], total: int) -> Iterator[Any]:
    """Show progress on a terminal."""
    for done, item in enumerate(items, 1):
        if sys.stderr.isatty():
            end = "\r" if done < total else "\r\033[K"
            print(f"{done} of {total}", end=end, file=sys.stderr, flush=True)
        yield item


def _update_docs(
    args: argparse.Namespace, pin: Pin, tables: Sequence[report.Table]
) -> None:
    page = DOCS / "benchmark.md"
    machine = report.Table("machine", f"Measured on {report.machine()}.", (), ())
    text = report.with_tables(page.read_text(), pin.version, [machine, *tables])
    replace_file(page, text.encode())
    swept = any(table.name == "losses" for table in tables)
    if swept and pin == get_pin():
        shutil.copyfile(args.out / PLOT, DOCS / PLOT)
