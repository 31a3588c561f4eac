"""The options of scripts/bench. This runs before the environment is set up."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmark.layouts import FOR_LOAD, FOR_PREFILL, NAMED
from kvpatch.advise.description import MAX_BLOCKS
from kvpatch.errors import Exit, KvpatchError
from kvpatch.traffic.options import add_flags, whole_number
from kvpatch.traffic.synthetic import SYNTHETIC
from rig import bootstrap
from rig.paths import ROOT

PARTS = "prefill", "offload", "search", "tier-search", "load", "ttft"
MAX_REQUESTS = 2000
IN_FLIGHT = 16


class PoolSize(NamedTuple):
    amount: int
    in_bytes: bool
    """Or else in tokens."""


def _sizes(most: int) -> Callable[[str], list[int]]:
    return lambda text: [whole_number(1, most)(size) for size in text.split(",")]


def _pool_sizes(text: str) -> list[PoolSize]:
    sizes = []
    for size in text.split(","):
        match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(k|m|gib)?", size.strip().lower())
        if not match or not float(match[1]):
            raise argparse.ArgumentTypeError(f"`{size}` is not like 400k, 2M or 40GiB")
        factor = {None: 1, "k": 10**3, "m": 10**6, "gib": 1 << 30}[match[2]]
        sizes.append(PoolSize(round(float(match[1]) * factor), match[2] == "gib"))
    return sizes


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measure stock vLLM beside patched, in a full pool. "
        "See docs/benchmark.md.",
        epilog="An option that takes NAME... may also be repeated.",
    )
    add = parser.add_argument_group("what to measure").add_argument

    def add_list(flag: str, help: str, choices: tuple[str, ...] | None = None) -> None:
        add(
            flag, nargs="+", action="extend", metavar="NAME", choices=choices, help=help
        )

    add_list("--part", f"{', '.join(PARTS)} (default: the first)", PARTS)
    add_list(
        "--layout",
        f"{', '.join(NAMED)}, a file, a log, or a description such as "
        f"'{NAMED['qwen']}' (default: {', '.join(FOR_PREFILL)}; for `load`, "
        f"{', '.join(FOR_LOAD)})",
    )
    workloads = (*SYNTHETIC, "tenants", "trace")
    add_list(
        "--workload",
        f"{', '.join(workloads)} (default: the traces, or else tenants)",
        workloads,
    )
    add("--blocks", type=_sizes(MAX_BLOCKS), metavar="N,N", help="the pools, in blocks")
    add(
        "--pool-size",
        type=_pool_sizes,
        metavar="SIZE,SIZE",
        help="the pools of `prefill` and `offload`: in tokens of full attention, as "
        "400k, or as 40GiB for a layout that has block_bytes",
    )
    add(
        "--tier-size",
        type=_pool_sizes,
        metavar="SIZE,SIZE",
        help="the CPU tiers of `offload`, in the same units (default: 2M,4M behind a "
        "pool of 500k)",
    )
    add(
        "--in-flight",
        type=whole_number(1, 1024),
        default=IN_FLIGHT,
        metavar="N",
        help="`prefill` runs again with this many requests at once; 1 leaves "
        "that out (default: %(default)s)",
    )
    add(
        "--seeds",
        type=whole_number(1, 100_000),
        default=300,
        metavar="N",
        help="how many seeds `search` and `tier-search` try (default: %(default)s)",
    )
    add(
        "--first-seed",
        type=whole_number(0),
        default=0,
        metavar="N",
        help="the first of them (default: %(default)s)",
    )
    add(
        "--aged",
        type=whole_number(1),
        default=5000,
        metavar="N",
        help="the requests that the aged server of `load` has served "
        "(default: %(default)s)",
    )
    add(
        "--repeats",
        type=whole_number(1, 1000),
        default=3,
        metavar="N",
        help="repeats of each timing (default: %(default)s)",
    )
    add("--pin", help="the vLLM release (default: the main pin)")
    add("--tree", type=Path, help="measure this vLLM source tree as the patched one")

    add = parser.add_argument_group("traces").add_argument
    add(
        "--trace",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a trace in any form that `kvpatch advise` reads; repeat it for more",
    )
    add("--tokenizer", metavar="MODEL", help="for a trace that holds text")
    add("--chat-template", metavar="FILE", help="instead of the tokenizer's own")
    add_flags(add, MAX_REQUESTS)

    add = parser.add_argument_group("output").add_argument
    add(
        "--out",
        type=Path,
        default=ROOT / ".work" / "bench",
        metavar="DIR",
        help="where results.json and results.md go (default: .work/bench)",
    )
    add(
        "--update-docs",
        action="store_true",
        help="put the tables of the parts that ran in docs/benchmark.md",
    )
    add(
        "--docs-section",
        metavar="NAME",
        help="with --update-docs, replace the tables that are marked with this name",
    )
    add(
        "--check",
        action="store_true",
        help="exit with 1 if the series needs over 1.02 times stock's prefill in "
        "`prefill` or `offload`, or if a search finds losses beyond its limits",
    )
    add("--no-cache", action="store_true", help="replay stock's hits, even if cached")
    return parser


def main() -> int:
    options = parser()
    args = options.parse_args()
    if "trace" in (args.workload or ()) and not args.trace:
        options.error("--workload trace needs --trace FILE")
    args.part = args.part or ["prefill"]
    if args.tier_size and "offload" not in args.part:
        options.error("--tier-size needs the part `offload`")
    if args.trace and not {"prefill", "offload"} & set(args.part):
        options.error("--trace needs the part `prefill` or `offload`")
    if args.check and set(args.part) <= {"load", "ttft"}:
        options.error("--check has no limit for `load` or `ttft`")
    if args.tree and not (args.tree / "vllm" / "__init__.py").is_file():
        options.error(f"--tree {args.tree} is no vLLM source tree")
    try:
        bootstrap.enter()
        from benchmark.run import run

        return run(args)
    except KvpatchError as error:
        print(f"scripts/bench: {error}", file=sys.stderr)
        return error.code
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
