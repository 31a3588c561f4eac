"""The options of scripts/bench. This runs before the environment is set up."""

import argparse
import sys
from pathlib import Path

from benchmark.layouts import BUILT_IN, FOR_TRACES
from benchmark.workloads import SYNTHETIC
from kvpatch.errors import Exit, KvpatchError
from rig import bootstrap
from rig.paths import ROOT

PARTS = ("hits", "pool", "cost", "lookup", "ttft")


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"`{text}` is not a whole number")
    return int(text)


def _positive(text: str) -> int:
    if not _count(text):
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def _sizes(text: str) -> list[int]:
    return [_positive(size) for size in text.split(",")]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measure stock vLLM, stock with dense retention, and patched, "
        "beside the longest possible hit. See docs/benchmark.md.",
        epilog="An option that takes NAME... may also be repeated.",
    )
    add = parser.add_argument_group("what to measure").add_argument

    def add_list(flag: str, help: str, choices: tuple[str, ...] | None = None) -> None:
        add(
            flag, nargs="+", action="extend", metavar="NAME", choices=choices, help=help
        )

    add_list("--part", f"{', '.join(PARTS)} (default: all)", PARTS)
    add_list(
        "--layout",
        f"{', '.join(BUILT_IN)}, a file, or a description such as "
        f"'{BUILT_IN['swa-128']}' (default: all of those built in; for a trace, "
        f"{', '.join(FOR_TRACES)})",
    )
    workloads = (*SYNTHETIC, "trace")
    add_list("--workload", f"{', '.join(workloads)} (default: all)", workloads)
    pools = parser.add_mutually_exclusive_group()
    pools.add_argument(
        "--pools",
        type=_positive,
        default=6,
        metavar="N",
        help="how many pool sizes, from the smallest that starts to one that evicts "
        "nothing; 1 runs the latter alone (default: %(default)s)",
    )
    pools.add_argument(
        "--blocks", type=_sizes, metavar="N,N", help="these pool sizes, in blocks"
    )
    add(
        "--full-pool",
        action="store_true",
        help="in `hits` and `cost`, start from a pool full of unrelated prompts, "
        "as in a server that has run for a while",
    )
    add(
        "--repeats",
        type=_positive,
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
        metavar="FILE",
        help="JSON lines in kv-cache-tester's format or Mooncake's; may be compressed",
    )
    add("--trace-lines", type=_positive, metavar="N", help="replay the first N only")
    add(
        "--trace-block",
        type=_positive,
        metavar="TOKENS",
        help="tokens for each hash id, where the trace doesn't say "
        "(default: 64 for sessions, 512 for Mooncake's format)",
    )
    add(
        "--trace-tail",
        type=_count,
        metavar="TOKENS",
        help="tokens at a prompt's end that its follow-up replaces "
        "(default: what the trace shows)",
    )
    add(
        "--trace-reply",
        type=_positive,
        default=8,
        metavar="TOKENS",
        help="cut replies, which no later prompt can reuse, to this length "
        "(default: %(default)s)",
    )

    add = parser.add_argument_group("output").add_argument
    add(
        "--out",
        type=Path,
        default=ROOT / ".work" / "bench",
        metavar="DIR",
        help="where results.json, results.md and benchmark.png go "
        "(default: .work/bench)",
    )
    add("--every-pool", action="store_true", help="print a row for each pool size")
    add(
        "--update-docs",
        action="store_true",
        help="put the tables of the parts that ran, and the plot, in docs/",
    )
    add(
        "--check",
        action="store_true",
        help="exit with 1 if patched hits less than stock at any pool size",
    )
    add("--no-cache", action="store_true", help="replay stock's hits, even if cached")
    return parser


def main() -> int:
    options = parser()
    args = options.parse_args()
    if "trace" in (args.workload or ()) and not args.trace:
        options.error("--workload trace needs --trace FILE")
    if args.trace and args.workload and "trace" not in args.workload:
        args.workload.append("trace")
    args.part = args.part or (("hits",) if args.workload == ["trace"] else PARTS)
    if "hits" not in args.part and (args.trace or args.check):
        options.error("--trace and --check need the part `hits`")
    if args.workload == ["trace"] and {"pool", "cost"} & set(args.part):
        options.error("the parts `pool` and `cost` need a synthetic --workload")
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
