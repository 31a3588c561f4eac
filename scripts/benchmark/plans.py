"""From the options to what each part replays. This imports no vLLM."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmark import hits, layouts, offload, prefill
from benchmark.sides import Side
from kvpatch.advise.description import Description
from kvpatch.pins import get_pin
from kvpatch.sim import Layout
from kvpatch.traffic import formats, options, synthetic, trace
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.tokenizing import Source
from rig import trees

_HITS_POOLS = 6
_TRACE_NAMES = {formats.SESSIONS: "agents", formats.MOONCAKE: "chats"}
_load = trace.load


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

    def synthetic_or(self, default: Iterable[str] = synthetic.SYNTHETIC) -> list[str]:
        names = dict.fromkeys(self._args.workload or default)
        return [name for name in names if name in synthetic.SYNTHETIC]

    def _trace(self, path: Path, sampled: bool) -> trace.Trace:
        args = self._args
        settings = options.from_flags(args)
        if not sampled:
            settings = replace(settings, max_requests=None)
        if args.tokenizer:  # vLLM renders the text.
            flags = (
                ("--chat-template", args.chat_template) if args.chat_template else ()
            )
            source = Source(args.tokenizer, flags)
            tree = args.tree.resolve() if args.tree else trees.stock(get_pin(args.pin))
            with closing(Side("reader", tree)) as side:
                found = side.call("plans._load", path, settings, source)
        else:
            found = _load(path, settings)
        count = len(found.workload.calls)
        summary = f"{path.name}: {count:,} requests from {found.sessions:,} records."
        self.notes.append(" ".join([summary, *found.notes]))
        return found

    def sweeps(self) -> list[hits.Sweep]:
        args = self._args
        traffic: list[tuple[Workload, Iterable[str]]] = [
            (synthetic.synthetic(name), layouts.BUILT_IN)
            for name in self.synthetic_or()
        ]
        if len(args.trace) == 1:
            found = self._trace(args.trace[0], sampled=False)
            traffic.append((found.workload, layouts.FOR_TRACES))
        pools = args.blocks or args.pools or _HITS_POOLS
        return [
            hits.Sweep(workload, name, layout, pools, args.full_pool)
            for workload, default in traffic
            for name, layout in self.layouts_or(default).items()
        ]

    def cases(self) -> list[prefill.Case]:
        cases, in_flight = [], self._args.in_flight
        for workload, share in self._workloads():
            described = self._descriptions(layouts.REAL_PROPORTIONS)
            pools = {
                name: self._pools(share, name, description)
                or prefill.pool_sizes(workload)
                for name, description in described.items()
            }
            kept = self._fitting(workload, pools)
            for name, sizes in pools.items():
                case = prefill.Case(kept, name, described[name].layout, sizes)
                cases.append(case)
                if in_flight > 1:
                    middle = sizes[len(sizes) // 2]
                    cases.append(replace(case, pools=[middle], in_flight=in_flight))
        return cases

    def tiers(self) -> list[offload.Case]:
        cases = []
        for workload, share in self._workloads():
            described = self._descriptions(layouts.REAL_PROPORTIONS)
            pools = {
                name: self._pools(share, name, description) or [offload.POOL]
                for name, description in described.items()
            }
            kept = self._fitting(workload, pools)
            for name, description in described.items():
                given = _in_tokens(
                    self._args.tier_size, "--tier-size", name, description
                )
                tiers = sorted({round(size * share) for size in given})
                cases += [
                    offload.Case(kept, name, description.layout, pool, tier)
                    for pool in pools[name]
                    for tier in tiers or offload.TIERS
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
            found = self._trace(path, sampled=True)
            name = path.name.partition(".")[0]
            if not self._args.trace_block:  # Or else it was converted to that format.
                name = _TRACE_NAMES.get(found.format, name)
            name = str(path) if name in names else name
            names.add(name)
            yield Workload(name, found.workload.calls), found.share
        for name in self.synthetic_or(()):
            yield synthetic.synthetic(name), 1
        if "tenants" in (self._args.workload or ["tenants"]):
            yield synthetic.tenants(), 1

    def _pools(self, share: float, name: str, described: Description) -> list[int]:
        """In tokens. The sizes given are for the whole trace, so a sample gets less."""
        args = self._args
        per_token = prefill.blocks_per_token(described.layout)
        sizes = _in_tokens(args.pool_size, "--pool-size", name, described) or [
            count / per_token for count in args.blocks or ()
        ]
        return sorted({round(size * share) for size in sizes})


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
