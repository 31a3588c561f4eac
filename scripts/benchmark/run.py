"""One run of the benchmark, from its options to its files."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from benchmark import layouts, load, prefill, report, search, ttft
from benchmark.plans import Plans
from benchmark.sides import Side, Sides
from kvpatch.errors import Exit, KvpatchError
from kvpatch.files import replace_file
from kvpatch.pins import Pin, get_pin
from kvpatch.traffic.files import BadInput
from rig import kernels, preload, trees
from rig.paths import ROOT, cache_dir

PAGE = ROOT / "docs" / "benchmark.md"

T = TypeVar("T")


class Run:
    """What the options ask for."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        is_users_tree = args.tree and not args.pin
        self.pin = trees.pin_of(args.tree) if is_users_tree else get_pin(args.pin)
        self.cache: Path | None = cache_dir() / "bench" / self.pin.sha256[:16]
        if args.no_cache:
            self.cache = None
        # The user's files are read first: a fault in them costs no import of vLLM.
        self.plans = plans = Plans(args, self.pin.version in layouts.DENSE_BY_DEFAULT)
        makers = {"prefill": plans.cases, "offload": plans.tiers}
        self.cases = {part: makers[part]() for part in args.part if part in makers}
        self.loaded = plans.layouts_or(layouts.FOR_LOAD) if "load" in args.part else {}

    def measure(self, part: str, sides: Sides) -> tuple[list[Any], list[report.Table]]:
        args = self.args
        if cases := self.cases.get(part):
            totals = _counted(prefill.measure(sides, cases, self.cache), len(cases))
            return totals, prefill.tables(totals)
        if part == "load":
            costs = list(load.measure(sides, self.loaded, args.aged, args.repeats))
            return costs, [load.table(costs)]
        if part == "ttft":
            paths = sides.stock.tree, sides.patched.tree, _kernels(self.pin)
            groups = _counted(ttft.measure(*paths, args.repeats), len(ttft.MODELS))
            times = [row for group in groups for row in group]
            return times, [ttft.table(times)]
        seeds = range(args.first_seed, args.first_seed + args.seeds)
        trials = search.measure(sides, seeds, part == "tier-search", self.cache)
        ratios = _counted(trials, len(seeds))
        return ratios, [search.table(ratios)]


def run(args: argparse.Namespace) -> int:
    this = Run(args)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"--out {args.out}", error.strerror) from None
    results: dict[str, Any] = {"vllm": this.pin.version, "machine": report.machine()}
    results |= {"layouts": this.plans.layouts, "notes": this.plans.notes}
    print(
        f"vLLM {this.pin.version} on {results['machine']}", *results["notes"], sep="\n"
    )

    tables: list[report.Table] = []
    with _sides(args, this.pin) as sides:
        for name, layout in this.plans.layouts.items():
            sides.require(name, layout)
        for part in dict.fromkeys(args.part):
            results[part], new = this.measure(part, sides)
            tables += new
            for table in new:
                print(f"\n{table.markdown()}", flush=True)
            report.write(args.out, results, tables)
    print(f"\nThe results are in {args.out}")
    if args.update_docs:
        _update_docs(this.pin, tables, args.docs_section)
    return int(args.check and _loses(results))


def _loses(results: dict[str, Any]) -> bool:
    totals = *results.get("prefill", ()), *results.get("offload", ())
    searches = (results[part] for part in ("search", "tier-search") if part in results)
    is_over = any(row.worst > prefill.TOLERANCE for row in totals)
    return is_over or any(map(search.loses, searches))


@contextmanager
def _sides(args: argparse.Namespace, pin: Pin) -> Iterator[Sides]:
    tree = args.tree.resolve() if args.tree else trees.patched(pin)
    preload.libraries()
    with closing(Side(trees.stock(pin))) as stock, closing(Side(tree)) as patched:
        yield Sides(stock, patched)


def _kernels(pin: Pin) -> Path:
    try:
        return kernels.build(pin)
    except kernels.KernelsUnavailable as reason:
        message = f"the part `ttft` can't run here: {reason}"
        raise KvpatchError(Exit.ENVIRONMENT, message) from None


def _counted(items: Iterable[T], total: int) -> list[T]:
    """Collect the items, and show progress on a terminal."""
    found = []
    for done, item in enumerate(items, 1):
        if sys.stderr.isatty():
            end = "\r" if done < total else "\r\033[K"
            print(f"{done} of {total}", end=end, file=sys.stderr, flush=True)
        found.append(item)
    return found


def _update_docs(pin: Pin, tables: Sequence[report.Table], section: str | None) -> None:
    machine = report.Table("machine", f"Measured on {report.machine()}.", (), ())
    marker = f"{pin.version} {section}" if section else pin.version
    text = report.with_tables(PAGE.read_text(), marker, [machine, *tables])
    replace_file(PAGE, text.encode())
