"""KV connectors for the shadow worker, backed by a store that has everything."""

from dataclasses import dataclass
from operator import attrgetter

from shadow_worker import NoTransfers, Sequence
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.outputs import KVConnectorOutput


@dataclass
class Offer:
    """What the store has for a request: its first `end` tokens."""

    end: int
    is_async: bool = True
    delay: int = 0
    fails: bool = False


@dataclass
class Load:
    name: str
    request: object
    tokens: list
    end: int
    tables: list
    targets: list  # (group index, column)
    is_async: bool
    delay: int
    fails: bool


@dataclass
class Loads(KVConnectorMetadata):
    loads: list


class OffloadConnector(KVConnectorBase_V1, SupportsHMA):
    """Loads the pages past the local hit, by position, as offloading does."""

    stores_by_position = False
    """It stores nothing."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.layout = None
        self.offers = {}
        self.loads = []

    def wanted(self, request, group, column, block, num_local):
        if group.kind == "dflash":  # Its lookup asks only for what drafts read.
            num_local = max(num_local, request.num_tokens - group.window + 1)
        return column >= num_local // self.layout.span(group)

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        offer = self.offers.get(request.request_id)
        if offer is None or offer.end <= num_computed_tokens:
            return 0, False
        return offer.end - num_computed_tokens, offer.is_async

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if not num_external_tokens:
            return
        offer = self.offers.pop(request.request_id)
        num_local = offer.end - num_external_tokens
        targets = [
            (index, column)
            for index, group in enumerate(self.layout.groups)
            for column, block in enumerate(blocks.blocks[index])
            if column * self.layout.span(group) < offer.end
            and not block.is_null
            and self.wanted(request, group, column, block, num_local)
        ]
        self.loads.append(
            Load(
                request.request_id,
                request,
                list(request.all_token_ids),
                offer.end,
                blocks.get_block_ids(),
                targets,
                offer.is_async,
                offer.delay * offer.is_async,
                offer.fails and offer.is_async,
            )
        )

    def build_connector_meta(self, scheduler_output):
        loads, self.loads = self.loads, []
        return Loads(loads)

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def worker_side(self, *args, **kwargs):
        raise NotImplementedError("the shadow worker runs the loads")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = worker_side


class PrefillConnector(OffloadConnector):
    """Loads every page that has no hash, as NIXL does; always asynchronous."""

    supports_divergent_local_hybrid_hits = True

    def wanted(self, request, group, column, block, num_local):
        return block.block_hash is None


def lost(load):
    """What a failed load leaves unwritten. Only a lone group can name its blocks."""
    if len(load.tables) > 1:
        return load.targets
    return load.targets[len(load.targets) // 2 :]


class StoreTransfers(NoTransfers):
    """The worker's side of both. An asynchronous load takes `delay` more steps."""

    def __init__(self, worker):
        self.worker = worker
        self.loads = []

    def start(self, output):
        for load in output.kv_connector_metadata.loads:
            if load.is_async:
                self.erase(load, load.targets)
                self.loads.append(load)
            else:
                self.fill(load)
                self.fill_running_states(load)

    def report(self, output):
        due = [load for load in self.loads if not load.delay]
        self.loads = [load for load in self.loads if load.delay]
        for load in self.loads:
            load.delay -= 1
        for load in due:
            self.fill(load)
            if load.fails:
                self.erase(load, lost(load))
        done = {load.name for load in due}
        report = KVConnectorOutput(finished_recving=done)
        for load in filter(attrgetter("fails"), due):
            if len(load.tables) == 1:
                report.invalid_block_ids |= {load.tables[0][c] for _, c in lost(load)}
            else:
                report.failed_recving.add(load.name)
        return report if done else None

    def erase(self, load, targets):
        for index, column in targets:
            self.worker.pages.pop(load.tables[index][column], None)

    def fill(self, load):
        worker, layout = self.worker, self.worker.layout
        seq = Sequence(load.name, load.tables, load.end)
        seq.describe(load.request, layout)
        seq.extend(load.tokens)
        self.erase(load, load.targets)
        for index, column in load.targets:
            span = layout.span(layout.groups[index])
            if layout.groups[index].kind != "mamba":
                end = min((column + 1) * span, load.end)
                worker.write(seq, index, column * span, end)
                worker.note_drafts(seq, index, 0, end)  # The store's writer did.
            elif column == (load.end - 1) // span:
                worker.set_state(seq, index, column, load.end)

    def fill_running_states(self, load):
        """The runner has already moved each state to where the step reads it, so a
        synchronous load must write it there too, as MoRIIO's does."""
        seq = self.worker.seqs[load.name]
        for index, (running, _) in seq.state_columns.items():
            self.worker.set_state(seq, index, running, load.end)
