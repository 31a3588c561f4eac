"""The shadow engine beside any connector that it can run, or several at once."""

import contextlib
from dataclasses import replace

from shadow_connector import OffloadConnector, StoreTransfers
from shadow_engine import ShadowEngine
from shadow_offload import OffloadTransfers, SimpleTransfers
from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector
from vllm.v1.outputs import KVConnectorOutput

from kvpatch.sim import Stalled, traits
from kvpatch.sim.connectors import simple_offload

MAX_IDLE_STEPS = 250


class MultiTransfers:
    """Gives each of MultiConnector's children its own part of a step."""

    def __init__(self, children):
        self.children = children

    @property
    def num_loads(self):
        return sum(getattr(child, "num_loads", 0) for child in self.children)

    def call(self, method, output):
        parts = zip(self.children, output.kv_connector_metadata.metadata, strict=True)
        return [
            getattr(child, method)(replace(output, kv_connector_metadata=part))
            for child, part in parts
        ]

    def flush(self, output):
        self.call("flush", output)

    def start(self, output):
        self.call("start", output)

    def report(self, output):
        reports = [r or KVConnectorOutput() for r in self.call("report", output)]
        fields = ["finished_recving", "invalid_block_ids"]
        fields += ["failed_recving"] * traits.failed_loads
        merged = {
            name: set().union(*(getattr(report, name) or () for report in reports))
            for name in fields
        }
        jobs = tuple(report.kv_connector_worker_meta for report in reports)
        jobs = multi_connector.MultiKVConnectorWorkerMetadata(jobs)
        return KVConnectorOutput(**merged, kv_connector_worker_meta=jobs)


class TransferEngine(ShadowEngine):
    """`failure_rate` is the share of OffloadingConnector's loads that fail."""

    def __init__(self, layout, connector=None, seed=0, failure_rate=0, **options):
        super().__init__(layout, connector, seed, **options)
        self.mocks = []
        self.seed, self.failure_rate = seed, failure_rate
        self.worker.transfers = self.transfers_of(self.scheduler.connector)

    def transfers_of(self, connector):
        if isinstance(connector, multi_connector.MultiConnector):
            return MultiTransfers(list(map(self.transfers_of, connector._connectors)))
        if isinstance(connector, OffloadConnector):
            connector.layout = self.layout
            self.mocks.append(connector)
            return StoreTransfers(self.worker)
        if isinstance(connector, simple_offload(1)["connector"]):
            return SimpleTransfers(self.worker.pages, self.seed)
        transfers = OffloadTransfers(self, self.worker.pages, self.seed, connector)
        transfers.copies.failure_rate = self.failure_rate
        return transfers

    def add(self, prompt, max_tokens=1, offers=(), **options):
        """`offers` has one for each mock connector, or None."""
        request = super().add(prompt, max_tokens, **options)
        for mock, offer in zip(self.mocks, offers, strict=False):
            mock.offers[request.request_id] = offer
        return request

    def drain(self, until=None):
        """The engine goes on stepping for the stores of finished requests."""
        super().drain(until or (lambda: not self.scheduler.requests))
        if until:
            return
        for _ in range(MAX_IDLE_STEPS):
            if not self.scheduler.has_requests():
                return super().drain()
            self.step()
        raise Stalled("the connector's stores never end")

    def reset_connector(self, preempts=False):
        """/reset_prefix_cache, which fails while any block is held."""
        refusal = contextlib.suppress(*[RuntimeError] * preempts)
        with refusal:
            self.scheduler.reset_prefix_cache(preempts, reset_connector=True)
