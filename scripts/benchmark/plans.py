"""From the options to what each part replays. This imports no vLLM."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmark import layouts, prefill
from kvpatch.advise.description import Description
from kvpatch.pins import get_pin
from kvpatch.sim import Layout
from kvpatch.traffic import formats, options, synthetic, trace
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.tokenizing import Source
from rig import environment, trees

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

    def descriptions(self, default: Iterable[str]) -> dict[str, Description]:
        found = self._given or layouts.describe_all(default, self._dense)
        self.layouts |= {name: x.layout for name, x in found.items()}
        return found

    def _trace(self, path: Path) -> trace.Trace:
        args = self._args
        settings = options.from_flags(args)
        if args.tokenizer:  # vLLM renders the text.
            template = args.chat_template
            flags = ("--chat-template", template) if template else ()
            tree = args.tree or trees.stock(get_pin(args.pin))
            with environment.side_on(tree) as side:
                source = Source(args.tokenizer, flags)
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
        for case, pools, _ in self._each(prefill.pool_sizes):
            cases += [replace(case, pool_tokens=size) for size in pools]
            if in_flight > 1:
                is_given = self._args.pool_size or self._args.blocks
                busy = pools if is_given else [pools[len(pools) // 2]]
                cases += [
                    replace(case, pool_tokens=x, in_flight=in_flight) for x in busy
                ]
        return cases

    def tiers(self) -> list[prefill.Case]:
        return [
            replace(case, pool_tokens=pool, tier_tokens=tier)
            for case, pools, tiers in self._each(lambda _: [_POOL])
            for pool in pools
            for tier in tiers or _TIERS
        ]

    def _each(
        self, default_pools: Callable[[Workload], list[int]]
    ) -> Iterator[tuple[prefill.Case, list[int], list[int]]]:
        """Yield each workload on each layout, with its pools and its tiers."""
        args, described = self._args, self.descriptions(layouts.FOR_PREFILL)
        for workload, share in self._workloads():
            pools = {
                name: _tokens(args.pool_size, "--pool-size", name, x, share)
                or _of_blocks(args.blocks or (), x, share)
                or default_pools(workload)
                for name, x in described.items()
            }
            kept = prefill.fitting(workload, min(map(min, pools.values())))
            if lost := len(workload.calls) - len(kept.calls):
                self.notes.append(
                    f"{workload.name}: the conversations that outgrow the smallest "
                    f"pool are left out, with {lost:,} requests."
                )
            for name, x in described.items():
                tiers = _tokens(args.tier_size, "--tier-size", name, x, share)
                yield prefill.Case(kept, name, x.layout, 0), pools[name], tiers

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


def _of_blocks(
    counts: Iterable[int], described: Description, share: float
) -> list[int]:
    per_token = prefill.blocks_per_token(described.layout)
    return sorted({round(count / per_token * share) for count in counts})


def _tokens(
    sizes: Any, flag: str, name: str, described: Description, share: float
) -> list[int]:
    """Return the sizes in tokens. A sample of a trace gets its share of each."""
    tokens = {round(amount * share) for amount, in_bytes in sizes or () if not in_bytes}
    memory = [amount for amount, in_bytes in sizes or () if in_bytes]
    if memory and "block_bytes" not in described.given:
        raise BadInput(name, f"a {flag} in GiB needs block_bytes=N here")
    blocks = (amount // described.given["block_bytes"] for amount in memory)
    return sorted(tokens.union(_of_blocks(blocks, described, share)))
