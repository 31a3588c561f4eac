"""The worker's side of both CPU tiers, over the shadow worker's pages.

Their copy engine takes its time. The rest of OffloadingConnector's side is its own.
"""

import random
from collections import deque
from dataclasses import dataclass

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_offload import base
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata

EMPTY = None, []
MAX_DELAY = 3


def snapshot(memory, address):
    group, slots = memory.get(address, EMPTY)
    return group, list(slots)


def steady_part(early, late):
    """A copy may read a slot at any time while it runs, so one that changed is lost."""
    if early == late:
        return late
    if early[0] != late[0]:
        return EMPTY
    slots = zip(early[1], late[1], strict=True)
    return late[0], [a if a == b else None for a, b in slots]


@dataclass
class Copy:
    job: int
    source: dict
    target: dict
    pairs: list
    early: list
    """What the sources held when the job was submitted."""
    delay: int
    fails: bool = False

    def finish(self):
        if self.fails:
            return
        for (source, target), early in zip(self.pairs, self.early, strict=True):
            self.target[target] = steady_part(early, snapshot(self.source, source))


class LateCopies(base.OffloadingWorker):
    """Each job takes up to MAX_DELAY steps, unless it is waited for. As on a CUDA
    stream, the jobs of a queue end in order."""

    failure_rate = 0
    """The share of asynchronous loads that write nothing."""

    def __init__(self, pages, blocks_per_chunk, seed):
        self.pages, self.tier = pages, {}
        self.blocks_per_chunk = blocks_per_chunk
        self.rng = random.Random(seed)
        self.stores, self.loads, self.expedited = self.queues = [
            deque() for _ in range(3)
        ]
        self.done = []

    def pairs(self, device, host):
        """(block, (chunk, place in it)). A group may start inside a chunk."""
        if hasattr(device, "ptrs"):
            blocks, counts = device.ptrs, device.group_block_counts
        else:
            blocks, counts = device.block_ids, device.group_sizes
        blocks, chunks = deque(blocks.tolist()), deque(host.block_ids.tolist())
        for count, first in zip(counts, device.block_indices, strict=True):
            for column in range(first, first + count):
                place = column % self.blocks_per_chunk
                if column == first or not place:
                    chunk = chunks.popleft()
                yield blocks.popleft(), (chunk, place)
        assert not blocks and not chunks, "a job's blocks and chunks don't pair up"

    def submit(self, queue, job, source, target, pairs):
        early = [snapshot(source, address) for address, _ in pairs]
        for _, address in pairs:
            target.pop(address, None)
        delay = self.rng.randint(0, MAX_DELAY)
        may_fail = self.failure_rate > 0 and queue is self.loads
        fails = may_fail and self.rng.random() < self.failure_rate
        queue.append(Copy(job, source, target, pairs, early, delay, fails))
        return True

    def submit_store(self, job_id, device, host):
        pairs = list(self.pairs(device, host))
        return self.submit(self.stores, job_id, self.pages, self.tier, pairs)

    def submit_load(self, job_id, host, device, expedited=False):
        pairs = [pair[::-1] for pair in self.pairs(device, host)]
        queue = self.expedited if expedited else self.loads
        return self.submit(queue, job_id, self.tier, self.pages, pairs)

    def finish_first(self, queue):
        copy = queue.popleft()
        copy.finish()
        self.done.append(base.TransferResult(copy.job, not copy.fails))

    def wait(self, job_ids):
        for queue in self.queues:
            while any(copy.job in job_ids for copy in queue):
                self.finish_first(queue)

    def make_compute_wait(self, job_ids):
        self.wait(job_ids)

    def get_finished(self):
        for queue in self.queues:
            while queue and queue[0].delay <= 0:
                self.finish_first(queue)
            for copy in queue:
                copy.delay -= 1
        done, self.done = self.done, []
        return done


def caches_whose_addresses_are_block_ids(num_groups):
    tensor = base.CanonicalKVCacheTensor(torch.empty((1, 1), device="meta"), 1)
    groups = [[base.CanonicalKVCacheRef(0, 1)] for _ in range(num_groups)]
    return base.CanonicalKVCaches([tensor], groups)


class OffloadTransfers:
    """Calls the connector as a model runner does."""

    def __init__(self, simulator, pages, seed, connector=None):
        connector = connector or simulator.scheduler.connector
        self.connector = type(connector)(
            connector._vllm_config, KVConnectorRole.WORKER, simulator.cache
        )
        side = self.connector.connector_worker
        self.copies = LateCopies(pages, side.spec.blocks_per_chunk, seed)
        side.spec.get_worker = lambda _: self.copies
        groups = simulator.layout.groups
        side._init_worker(caches_whose_addresses_are_block_ids(len(groups)))
        self.num_loads = self.num_sync_loads = 0

    def flush(self, output):
        self.connector.handle_preemptions(output.kv_connector_metadata)

    def start(self, output):
        jobs = output.kv_connector_metadata.load_jobs.values()
        self.num_loads += len(jobs)
        self.num_sync_loads += sum(getattr(job, "sync", False) for job in jobs)
        self.connector.bind_connector_metadata(output.kv_connector_metadata)
        self.connector.start_load_kv(None)

    def report(self, output):
        self.connector.wait_for_save()
        _, loaded = self.connector.get_finished(output.finished_req_ids)
        jobs = self.connector.build_connector_worker_meta()
        self.connector.clear_connector_metadata()
        report = KVConnectorOutput(
            finished_recving=loaded, kv_connector_worker_meta=jobs
        )
        if self.copies.failure_rate:
            worker = self.connector.connector_worker
            report.failed_recving = worker.take_failed_recving()
        return report


class SimpleTransfers:
    """Simple CPU offload, whose jobs are a step's loads and a step's stores."""

    def __init__(self, pages, seed):
        self.copies = LateCopies(pages, 1, seed)
        self.num_loads = 0

    def flush(self, output):
        if output.kv_connector_metadata.need_flush:
            self.copies.wait({copy.job for q in self.copies.queues for copy in q})

    def start(self, output):
        jobs, copies = output.kv_connector_metadata, self.copies
        pairs = list(zip(jobs.load_cpu_blocks, jobs.load_gpu_blocks, strict=True))
        if pairs:
            self.num_loads += 1
            job = "load", jobs.load_event
            copies.submit(copies.loads, job, copies.tier, copies.pages, pairs)

    def report(self, output):
        jobs, copies = output.kv_connector_metadata, self.copies
        pairs = list(zip(jobs.store_gpu_blocks, jobs.store_cpu_blocks, strict=True))
        if pairs:
            job = "store", jobs.store_event
            copies.submit(copies.stores, job, copies.pages, copies.tier, pairs)
        loaded, stored = set(), {}
        for kind, event in (result.job_id for result in copies.get_finished()):
            if kind == "load":
                loaded.update(jobs.load_event_to_reqs.get(event, ()))
            else:
                stored[event] = 1
        return KVConnectorOutput(
            finished_recving=loaded,
            kv_connector_worker_meta=SimpleCPUOffloadWorkerMetadata(stored),
        )
