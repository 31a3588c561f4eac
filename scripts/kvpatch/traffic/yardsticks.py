"""What a replay's hits are judged by: the least possible, and a plain cache."""

import itertools
import math
import statistics
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvpatch.traffic.calls import Node, Workload

_Piece = tuple[Node, int]
"""A stretch of text in which no call ends or branches: its end, and its length."""


@dataclass(frozen=True)
class Score:
    prefill_tokens: int
    """Of all requests, the cold ones too."""
    prefill_ratio: float
    """As a multiple of the least possible."""
    median_excess: int
    """Tokens that the median warm request recomputes beyond its limit."""
    p95_excess: int = field(default=0, compare=False)
    """The same for the 95th percentile, by nearest rank."""


def score(workload: Workload, hits: Sequence[int], recomputed: int = 0) -> Score:
    """`recomputed` is what preempted requests computed a second time."""
    pairs = zip(workload.limits, hits, strict=True)
    excess = [max(limit - hit, 0) for limit, hit in pairs if limit]
    prefill = workload.prompt_tokens - sum(hits) + recomputed
    median = statistics.median_high(excess) if excess else 0
    p95 = sorted(excess)[math.ceil(len(excess) * 95 / 100) - 1] if excess else 0
    return Score(prefill, prefill / workload.least_prefill, median, p95)


def plain_hits(workload: Workload, capacity: int) -> list[int]:
    """The hits of an LRU cache of `capacity` tokens that can resume at any token.

    Windows and states cost it nothing, so it is what a plain transformer gets.
    """
    cached: OrderedDict[Node, int] = OrderedDict()
    size = 0
    hits = []
    for call, pieces in zip(workload.calls, _pieces(workload), strict=True):
        hit = 0
        for node, length in pieces:
            hit += cached.get(node, 0)
            if cached.get(node) != length:
                break
        hits.append(min(hit, call.length - 1))
        # The end of a text goes first, as in vLLM.
        for node, length in reversed(pieces):
            size += length - cached.pop(node, 0)
            cached[node] = length
        while size > capacity:
            oldest = next(iter(cached))
            evicted = min(cached[oldest], size - capacity)
            size -= evicted
            cached[oldest] -= evicted
            if not cached[oldest]:
                del cached[oldest]
    return hits


def _pieces(workload: Workload) -> Iterator[list[_Piece]]:
    """Cut what each call computes wherever any call ends or branches."""
    texts = [call.computed for call in workload.calls]
    root = Node(0)
    for index, text in enumerate(texts):
        root.add(text, index)
    for text in texts:
        node, pieces = root, []
        for token, count in text:
            lengths = node.children[token]
            cuts = sorted(length for length in lengths if length <= count)
            for start, end in itertools.pairwise([0, *cuts]):
                pieces.append((lengths[end], end - start))
            node = lengths[count]
        yield pieces
