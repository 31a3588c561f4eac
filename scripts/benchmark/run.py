"""One run of the benchmark, from its options to its files."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmark import (
    cost,
    hit_tables,
    hits,
    layouts,
    load,
    lookup,
    offload,
    plot,
    pool,
    prefill,
    report,
    search,
    ttft,
    uptime,
)
from benchmark.plans import Plans
from benchmark.sides import PATCHED, STOCK, Side, Sides
from kvpatch.errors import Exit, KvpatchError
from kvpatch.files import replace_file
from kvpatch.pins import Pin, get_pin
from kvpatch.traffic import synthetic
from kvpatch.traffic.files import BadInput
from rig import kernels, preload, trees
from rig.paths import ROOT, cache_dir

DOCS = ROOT / "docs"
PLOT = "benchmark.png"
_SEARCHES = "search", "tier-search"


def run(args: argparse.Namespace) -> int:
    pin = trees.pin_of(args.tree) if args.tree and not args.pin else get_pin(args.pin)
    # The user's files are read first: a fault in them costs no import of vLLM.
    plans = Plans(args, dense=pin.version in layouts.DENSE_BY_DEFAULT)
    cases = plans.cases() if "prefill" in args.part else []
    sweeps = plans.sweeps() if "hits" in args.part else []
    tiers = plans.tiers() if "offload" in args.part else []
    aging = plans.layouts_or(layouts.FOR_UPTIME) if "uptime" in args.part else {}
    loaded = plans.layouts_or(layouts.FOR_UPTIME) if "load" in args.part else {}
    needs_layouts = {"pool", "cost", "lookup"} & set(args.part)
    chosen = plans.layouts_or(layouts.BUILT_IN) if needs_layouts else {}
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"--out {args.out}", error.strerror) from None

    results: dict[str, Any] = {"vllm": pin.version, "machine": report.machine()}
    results |= {"full_pool": args.full_pool, "layouts": plans.layouts}
    results["notes"] = plans.notes
    tables: list[report.Table] = []
    print(f"vLLM {pin.version} on {results['machine']}")
    for remark in plans.notes:
        print(remark)

    def record(part: str, rows: Sequence[Any], new: Sequence[report.Table]) -> None:
        results[part] = rows
        if args.full_pool and part in ("hits", "cost"):
            new = [_of_full_pool(table) for table in new]
        tables.extend(new)
        for table in new:
            print(f"\n{table.markdown()}", flush=True)
        report.write(args.out, results, tables)

    with _sides(args, pin) as sides:
        for name, layout in plans.layouts.items():
            sides.stock.require(name, replace(layout, unit=None))
            sides.patched.require(name, layout)
        cache = None if args.no_cache else cache_dir() / "bench" / pin.sha256[:16]
        if "prefill" in args.part:
            by_case = _counted(prefill.measure(sides, cases, cache), len(cases))
            totals = [row for case in by_case for row in case]
            record("prefill", totals, prefill.tables(totals))
        if "offload" in args.part:
            behind = list(_counted(offload.measure(sides, tiers, cache), len(tiers)))
            record("offload", behind, offload.tables(behind))
        for part in (part for part in _SEARCHES if part in args.part):
            seeds = range(args.first_seed, args.first_seed + args.seeds)
            trials = search._measure(sides, seeds, part == "tier-search", cache)
            ratios = list(_counted(trials, len(seeds)))
            record(part, ratios, [search._table(ratios)])
        if "hits" in args.part:
            found = list(_counted(hits.measure(sides, sweeps, cache), len(sweeps)))
            rows = [row for sweep in found for row in sweep]
            record("hits", rows, hit_tables.tables(found, args.every_pool))
            plot.draw(found, f"vLLM {pin.version}", args.out / PLOT)
        if "pool" in args.part:
            traffic = [synthetic.synthetic(name) for name in plans.synthetic_or()]
            sizes = pool.measure(sides, chosen, traffic)
            needed = list(_counted(sizes, len(traffic) * len(chosen)))
            record("pool", needed, [pool.table(needed)])
        if "cost" in args.part:
            names = plans.synthetic_or(cost.WORKLOADS)
            costs = cost.measure(sides, chosen, names, args.repeats, args.full_pool)
            spent = list(_counted(costs, len(names) * len(chosen)))
            record("cost", spent, cost.tables(spent))
        if "uptime" in args.part:
            ages = list(uptime.measure(sides, aging, args.aged))
            record("uptime", ages, [uptime.table(ages)])
        if "load" in args.part:
            busy = list(load._measure(sides, loaded, args.repeats))
            results["allocations"] = growth = load._growth(sides, loaded, args.aged)
            record("load", busy, [load._table(busy, growth, args.aged)])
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
        _update_docs(pin, plans.notes if cases else [], tables, args.docs_section)
    loses = any(row.below_stock for row in results.get("hits", ())) or any(
        row.worst > prefill.TOLERANCE
        for row in (*results.get("prefill", ()), *results.get("offload", ()))
    )
    loses |= any(search._loses(results[part]) for part in results.keys() & _SEARCHES)
    return int(args.check and loses)


def _of_full_pool(table: report.Table) -> report.Table:
    caption = f"The pool starts full. {table.caption}"
    return replace(table, name=f"{table.name}-full", caption=caption)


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
    pin: Pin,
    notes: Sequence[str],
    tables: Sequence[report.Table],
    section: str | None = None,
) -> None:
    texts = {"machine": f"Measured on {report.machine()}."}
    if notes:
        texts["traffic"] = "\n".join(f"- {remark}" for remark in notes)
    prose = [report.Table(name, text, (), ()) for name, text in texts.items()]
    has_tier = any(table.name in ("offload", "search-tier") for table in tables)
    marker = f"{pin.version} {section}" if section else pin.version
    for page in (DOCS / "benchmark.md", *[DOCS / "offload.md"] * has_tier):
        text = report.with_tables(page.read_text(), marker, [*prose, *tables])
        replace_file(page, text.encode())
