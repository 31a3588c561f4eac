"""Prefill and decode on two shadow engines, joined by NIXL's scheduler side.

Blocks are paired by the method of NIXL's worker. Only the transport and the copies
to the host buffer are modelled, and nothing listens on a port.
"""

import copy
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

from shadow_engine import ShadowEngine
from shadow_worker import NULL, NoTransfers
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker import (
    NixlBaseConnectorWorker,
)
from vllm.v1.outputs import KVConnectorOutput

from kvpatch.sim import traits
from kvpatch.sim.layers import spec_class

MAX_DELAY = 3
LEASE_STEPS = 50
PATIENCE = 2000


def pair_blocks(layout, local, remote):
    """(local block, remote block) of each copy that a read makes."""
    worker = SimpleNamespace(
        _has_mamba=layout.has_mamba,
        _group_spec_types=[
            spec_class("mamba" if group.kind == "mamba" else "full")
            for group in layout.groups
        ],
    )
    paired = NixlBaseConnectorWorker._apply_prefix_caching(worker, local, remote, 1, 1)
    return [
        pair
        for ours, theirs in zip(*paired, strict=True)
        for pair in zip(ours, theirs, strict=True)
    ]


@dataclass
class Read:
    name: str
    remote_name: str
    pairs: list
    delay: int
    fails: bool


class NixlTransfers(NoTransfers):
    """One engine's worker side. `peer` is the other's."""

    def __init__(self, engine, host_buffer, failure_rate):
        self.layout, self.pages = engine.layout, engine.worker.pages
        self.exposed = {} if host_buffer else self.pages
        self.rng, self.failure_rate = random.Random(engine.worker.seed), failure_rate
        self.peer = None
        self.reads = []
        self.notified = set()
        self.num_loads = 0
        engine.worker.transfers = self
        engine.scheduler.connector.connector_scheduler.use_host_buffer = host_buffer
        engine.scheduler.recompute_kv_load_failures = True

    def start(self, output):
        for name, meta in output.kv_connector_metadata.reqs_to_recv.items():
            if not any(meta.local_block_ids):  # A whole local hit, or an abort.
                self.peer.notified.add(meta.remote.request_id)
                continue
            local, remote = meta.local_block_ids, meta.remote.block_ids
            pairs = pair_blocks(self.layout, local, remote)
            for block, _ in pairs:
                self.pages.pop(block, None)
            delay = self.rng.randint(0, MAX_DELAY)
            fails = self.rng.random() < self.failure_rate
            self.reads.append(Read(name, meta.remote.request_id, pairs, delay, fails))

    def save_to_host(self, output):
        for meta in output.kv_connector_metadata.reqs_to_save.values():
            for table in meta.local_block_ids:
                for block in set(table) - {NULL}:
                    self.exposed[block] = copy.deepcopy(self.pages.get(block))

    def finish(self, read):
        self.peer.notified.add(read.remote_name)
        if read.fails:
            return
        self.num_loads += 1
        for block, remote in read.pairs:
            if page := self.peer.exposed.get(remote):
                self.pages[block] = copy.deepcopy(page)

    def report(self, output):
        self.save_to_host(output)
        due = [read for read in self.reads if not read.delay]
        self.reads = [read for read in self.reads if read.delay]
        for read in self.reads:
            read.delay -= 1
        for read in due:
            self.finish(read)
        sent, self.notified = self.notified, set()
        result = KVConnectorOutput(
            finished_sending=sent, finished_recving={read.name for read in due}
        )
        for read in (read for read in due if read.fails):
            if len(self.layout.groups) == 1:
                result.invalid_block_ids |= {block for block, _ in read.pairs}
            else:
                result.failed_recving.add(read.name)
        return result


def on_finish(engine, handle):
    """Calls `handle(name, kv_transfer_params)` as the engine answers a request."""
    update = engine.scheduler.update_from_output

    def update_and_tell(*step):
        for outputs in update(*step).values():
            for output in outputs.outputs:
                if output.kv_transfer_params:
                    handle(output.request_id, output.kv_transfer_params)

    engine.scheduler.update_from_output = update_and_tell


class Disaggregated(ShadowEngine):
    """The decoder, with a prefiller and the proxy in front of the two.

    Besides NIXL's own, `connector_settings` may have `host_buffer` and the reads'
    `failure_rate`.
    """

    def __init__(self, layout, connector=None, connector_settings=None, **options):
        settings = dict(connector_settings or {})
        host_buffer = settings.pop("host_buffer", False)
        failure_rate = settings.pop("failure_rate", 0)
        if len(layout.groups) > 1 and not traits.failed_loads:
            failure_rate = 0
        options |= {"connector": NixlConnector, "connector_settings": settings}
        options["checks_lookahead"] = False
        self.prefiller = ShadowEngine(layout, **options)
        if settings.get("bidirectional_kv_xfer"):
            # In two tight pools, each side would wait for the other's lease to end.
            layout = replace(layout, num_blocks=2000)
        super().__init__(layout, **options)
        ours = NixlTransfers(self, host_buffer, failure_rate)
        theirs = NixlTransfers(self.prefiller, host_buffer, failure_rate)
        ours.peer, theirs.peer = theirs, ours
        self.prefilling = {}  # The prefiller's name -> the arguments of `add`.
        self.answered = {}  # With bidirectional_kv_xfer: name -> where its KV is.
        on_finish(self.prefiller, self.hand_over)
        on_finish(self, self.answered.__setitem__)

    def send(self, prompt, earlier=None, **arguments):
        """Has the prefiller compute `prompt`, and then the decoder answer it."""
        params = earlier or {"do_remote_decode": True, "do_remote_prefill": False}
        request = self.prefiller.add(prompt, kv_transfer_params=params)
        self.prefilling[request.request_id] = arguments | {"prompt": prompt}

    def hand_over(self, name, params):
        self.add(**self.prefilling.pop(name), kv_transfer_params=params)

    def next_turn(self, more, length, **arguments):
        """Goes on with the last chat that the decoder holds, and lets the others
        expire. The prompt is its text and `more`, cut to `length`."""
        if self.answered:
            name, params = self.answered.popitem()
            prompt = [*self.requests[name].all_token_ids, *more]
            self.send(prompt[:length], params, **arguments)
            self.expire()

    def expire(self):
        self.worker.transfers.notified.update(self.answered)
        self.answered.clear()

    def step(self):
        # The engines share one clock, in which held blocks soon expire.
        if self.num_steps % LEASE_STEPS == 0:
            self.expire()
        self.prefiller.step()
        return super().step()

    def run(self, num_steps):
        for _ in range(num_steps):
            self.step()

    def disconnect(self, place):
        """Aborts one of the decoder's requests, wherever it has got."""
        if requests := list(self.scheduler.requests.values()):
            self.abort(requests[place % len(requests)])

    def forget(self, side, every):
        engine = self.prefiller if side == "prefiller" else self
        engine.evict_free(every)

    def drain(self, until=None):
        for _ in range(PATIENCE):
            if not self.prefiller.scheduler.requests:
                break
            self.step()
        super().drain(until)
        self.prefiller.drain(until)
