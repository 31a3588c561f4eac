"""From the options to what each part replays. This imports no vLLM."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmark import layouts, prefill
from benchmark.sides import Side
from kvpatch.advise.description import Description
from kvpatch.pins import get_pin
from kvpatch.sim import Layout
from kvpatch.traffic import formats, options, synthetic, trace
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.tokenizing import Source
from rig import trees

_POOL, _TIERS = 500_000, (2_000_000, 4_000_000)
_TRACE_NAMES = {formats.SESSIONS: "agents", formats.MOONCAKE: "chats"}


class Plans:
    def __init__(self, args: argparse.Namespace, dense: bool) -> None:
        self._args = args
        self._dense = dense
        self._given = layouts.describe_all(args.layout or (), dense)
        self.layouts: dict[str, Layout] = {}
        """All that a part has asked for."""
        self.notes: list[str] = []
        """On the traffic."""

    def _descriptions(self, default: Iterable[str]) -> dict[str, Description]:
        found = self._given or layouts.describe_all(default, self._dense)
        self.layouts |= {name: x.layout for name, x in found.items()}
        return found

    def layouts_or(self, default: Iterable[str]) -> dict[str, Layout]:
        return {name: x.layout for name, x in self._descriptions(default).items()}

    def _trace(self, path: Path) -> trace.Trace:
        args = self._args
        settings = options.from_flags(args)
        if args.tokenizer:  # vLLM renders the text.
            flags = (
                ("--chat-template", args.chat_template) if args.chat_template else ()
            )
            source = Source(args.tokenizer, flags)
            tree = args.tree.resolve() if args.tree else trees.stock(get_pin(args.pin))
            with closing(Side(tree)) as side:
                found = side.call(trace.load, path, settings, source)
        else:
            found = trace.load(path, settings)
        count = len(found.workload.calls)
        summary = f"{path.name}: {count:,} requests from {found.sessions:,} records."
        self.notes.append(" ".join([summary, *found.notes]))
        return found

    def cases(self) -> list[prefill.Case]:
        """Given pools all run with company too. Of the default ones, only one does."""
        cases, in_flight = [], self._args.in_flight
        for workload, share in self._workloads():
            given = self._pools(share)
            default = prefill.pool_sizes(workload)
            pools = {name: sizes or default for name, sizes in given.items()}
            kept = self._fitting(workload, pools)
            for name, sizes in pools.items():
                case = prefill.Case(kept, name, self.layouts[name], 0)
                cases += [replace(case, pool_tokens=size) for size in sizes]
                busy = (given[name] or [sizes[len(sizes) // 2]]) * (in_flight > 1)
                cases += [
                    replace(case, pool_tokens=x, in_flight=in_flight) for x in busy
                ]
        return cases

    def tiers(self) -> list[prefill.Case]:
        cases = []
        for workload, share in self._workloads():
            pools = {name: x or [_POOL] for name, x in self._pools(share).items()}
            kept = self._fitting(workload, pools)
            for name, described in self._descriptions(layouts.FOR_PREFILL).items():
                given = _in_tokens(self._args.tier_size, "--tier-size", name, described)
                tiers = sorted({round(size * share) for size in given})
                cases += [
                    prefill.Case(kept, name, described.layout, pool, tier)
                    for pool in pools[name]
                    for tier in tiers or _TIERS
                ]
        return cases

    def _fitting(self, workload: Workload, pools: dict[str, list[int]]) -> Workload:
        kept = prefill.fitting(workload, min(map(min, pools.values())))
        if lost := len(workload.calls) - len(kept.calls):
            self.notes.append(
                f"{workload.name}: the conversations that outgrow the smallest "
                f"pool are left out, with {lost:,} requests."
            )
        return kept

    def _workloads(self) -> Iterator[tuple[Workload, float]]:
        """Yield each workload of `prefill`, and its share of the whole trace."""
        names = set()
        for path in self._args.trace:
            found = self._trace(path)
            name = path.name.partition(".")[0]
            if not self._args.trace_block:  # Or else it was converted to that format.
                name = _TRACE_NAMES.get(found.format, name)
            name = str(path) if name in names else name
            names.add(name)
            yield Workload(name, found.workload.calls), found.share
        default = () if self._args.trace else ["tenants"]
        for name in dict.fromkeys(self._args.workload or default):
            if name == "tenants":
                yield synthetic.tenants(), 1
            elif name != "trace":
                yield synthetic.synthetic(name), 1

    def _pools(self, share: float) -> dict[str, list[int]]:
        """Those given, in tokens. A sample of a trace gets its share of each."""
        args, pools = self._args, {}
        for name, described in self._descriptions(layouts.FOR_PREFILL).items():
            per_token = prefill.blocks_per_token(described.layout)
            sizes = _in_tokens(args.pool_size, "--pool-size", name, described) or [
                count / per_token for count in args.blocks or ()
            ]
            pools[name] = sorted({round(size * share) for size in sizes})
        return pools


def _in_tokens(
    sizes: Iterable[tuple[int, bool]] | None,
    flag: str,
    name: str,
    described: Description,
) -> list[float]:
    per_token = prefill.blocks_per_token(described.layout)
    found: list[float] = []
    for amount, in_bytes in sizes or ():
        if not in_bytes:
            found.append(amount)
        elif "block_bytes" in described.given:
            found.append(amount // described.given["block_bytes"] / per_token)
        else:
            raise BadInput(name, f"a {flag} in GiB needs block_bytes=N here")
    return found
