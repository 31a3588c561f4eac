"""One run of the benchmark, from its options to its files."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

from benchmark import layouts, load, prefill, report, search, ttft
from benchmark.plans import Plans
from benchmark.sides import Sides
from kvpatch.files import cache_dir, replace_file
from kvpatch.pins import Pin, get_pin
from kvpatch.traffic.files import BadInput
from rig import environment, kernels, trees
from rig.paths import ROOT

PAGE = ROOT / "docs" / "benchmark.md"
_MODULES = {"prefill": prefill, "offload": prefill, "load": load, "ttft": ttft}
_MODULES |= {"search": search, "tier-search": search}


def run(args: argparse.Namespace) -> int:
    pin = trees.pin_of(args.tree) if args.tree and not args.pin else get_pin(args.pin)
    # The user's files are read first: a fault in them costs no import of vLLM.
    plans = Plans(args, pin.version in layouts.DENSE_BY_DEFAULT)
    makers = {"prefill": plans.cases, "offload": plans.tiers}
    cases = {part: makers[part]() for part in args.part if part in makers}
    loaded = plans.descriptions(layouts.FOR_LOAD) if "load" in args.part else {}
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"--out {args.out}", error.strerror) from None
    results: dict[str, Any] = {"vllm": pin.version, "machine": report.machine()}
    results |= {"layouts": plans.layouts, "notes": plans.notes}
    print(f"vLLM {pin.version} on {results['machine']}", *plans.notes, sep="\n")

    paths = trees.stock(pin), args.tree or trees.patched(pin)
    cache = None if args.no_cache else cache_dir() / "bench" / pin.sha256[:16]
    seeds = range(args.first_seed, args.first_seed + args.seeds)

    def measure(sides: Sides, part: str) -> tuple[Iterable[Any], int | None]:
        """Return the part's rows as they come, and their number if that is known."""
        if part in cases:
            return prefill.measure(sides, cases[part], cache), len(cases[part])
        if part == "load":
            by_name = {name: plans.layouts[name] for name in loaded}
            return load.measure(sides, by_name, args.aged, args.repeats), None
        if part == "ttft":
            return ttft.measure(*paths, kernels.build(pin), args.repeats), None
        return search.measure(sides, seeds, part == "tier-search", cache), len(seeds)

    environment.preload()
    tables: list[report.Table] = []
    stock, patched = map(environment.side_on, paths)
    with stock, patched:
        sides = Sides(stock, patched)
        for name, layout in plans.layouts.items():
            sides.require(name, layout)
        for part in dict.fromkeys(args.part):
            rows, total = measure(sides, part)
            results[part] = list(tqdm(rows, part, total, leave=False, disable=None))
            for table in _MODULES[part].tables(results[part]):
                tables.append(table)
                print(f"\n{table.markdown()}", flush=True)
            report.write(args.out, results, tables)
    print(f"\nThe results are in {args.out}")
    if args.update_docs:
        _update_docs(pin, tables, args.docs_section)
    return int(args.check and _loses(results))


def _loses(results: dict[str, Any]) -> bool:
    totals = *results.get("prefill", ()), *results.get("offload", ())
    searches = (results[part] for part in ("search", "tier-search") if part in results)
    is_over = any(row.worst > prefill.TOLERANCE for row in totals)
    return is_over or any(map(search.loses, searches))


def _update_docs(pin: Pin, tables: Sequence[report.Table], section: str | None) -> None:
    machine = report.Table("machine", f"Measured on {report.machine()}.", (), ())
    marker = f"{pin.version} {section}" if section else pin.version
    text = report.with_tables(PAGE.read_text(), marker, [machine, *tables])
    replace_file(PAGE, text.encode())
