"""The options of scripts/bench. This runs before the environment is set up."""

import argparse
import re
from functools import partial
from pathlib import Path

from benchmark.layouts import FOR_LOAD, FOR_PREFILL, NAMED
from kvpatch.advise.description import MAX_BLOCKS
from kvpatch.command import Command, separated, whole_number
from kvpatch.traffic.options import add_flags
from kvpatch.traffic.synthetic import SYNTHETIC
from rig import bootstrap, trees
from rig.paths import ROOT

PARTS = "prefill", "offload", "search", "tier-search", "load", "ttft"


def _pool_size(text: str) -> tuple[int, bool]:
    """Return the amount, and whether it is in bytes and not in tokens."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(k|m|gib)?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"`{text}` is not like 400k, 2M or 40GiB")
    factor = {None: 1, "k": 10**3, "m": 10**6, "gib": 1 << 30}[match[2]]
    return round(float(match[1]) * factor), match[2] == "gib"


def parser() -> Command:
    parser = Command(
        prog="scripts/bench",
        description="Measure stock vLLM beside patched, in a full pool. "
        "See docs/benchmark.md.",
        epilog="An option that takes NAME... may also be repeated.",
    )
    add, add_list = parser.value, partial(parser.value, nargs="+", action="extend")
    add_list(
        "--part", "NAME", f"{', '.join(PARTS)} (default: the first)", choices=PARTS
    )
    add_list(
        "--layout",
        "NAME",
        f"{', '.join(NAMED)}, a file, a log, or a description such as "
        f"'{NAMED['qwen']}' (default: {', '.join(FOR_PREFILL)}; for `load`, "
        f"{', '.join(FOR_LOAD)})",
    )
    workloads = (*SYNTHETIC, "tenants", "trace")
    text = f"{', '.join(workloads)} (default: the traces, or else tenants)"
    add_list("--workload", "NAME", text, choices=workloads)
    add(
        "--blocks", "N,N", "the pools in blocks", separated(whole_number(1, MAX_BLOCKS))
    )
    add(
        "--pool-size",
        "SIZE,SIZE",
        "the pools of `prefill` and `offload`: in tokens of full attention, as "
        "400k, or as 40GiB for a layout that has block_bytes",
        separated(_pool_size),
    )
    text = "the CPU tiers of `offload`, likewise (default: 2M,4M behind a pool of 500k)"
    add("--tier-size", "SIZE,SIZE", text, separated(_pool_size))
    text = "`prefill` runs again with this many requests at once; 1 leaves that out"
    add("--in-flight", "N", text, whole_number(1, 1024), default=16)
    text = "how many seeds `search` and `tier-search` try"
    add("--seeds", "N", text, whole_number(1, 100_000), default=300)
    add("--first-seed", "N", "the first of them", whole_number(0), default=0)
    text = "the requests that the aged server of `load` has served"
    add("--aged", "N", text, whole_number(1), default=5000)
    add("--repeats", "N", "repeats of each timing", whole_number(1, 1000), default=3)
    parser.pin()
    add("--tree", "TREE", "a vLLM tree to measure as patched", trees.source_tree)

    text = "a trace in any form that `kvpatch advise` reads; repeat it for more"
    add("--trace", "FILE", text, Path, action="append", default=[])
    add("--tokenizer", "MODEL", "for a trace that holds text")
    add("--chat-template", "FILE", "instead of the tokenizer's own")
    add_flags(parser)

    text = "where results.json and results.md go"
    add("--out", "DIR", text, Path, default=ROOT / ".work" / "bench")
    parser.flag("--update-docs", "put the tables of this run in docs/benchmark.md")
    add(
        "--docs-section",
        "NAME",
        "with --update-docs, the mark of the tables to replace",
    )
    parser.flag(
        "--check",
        "exit with 1 if the series needs over 1.02 times stock's prefill in "
        "`prefill` or `offload`, or if a search finds losses beyond its limits",
    )
    parser.flag("--no-cache", "replay stock's hits, even if cached")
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
    bootstrap.enter()
    from benchmark.run import run

    return run(args)
