"""A --scheduler-cls that reads wrong KV in the way that the file $FAULT_FILE names."""

import os
import sys
from pathlib import Path

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

NULL_BLOCK = 0


def fault():
    return Path(os.environ["FAULT_FILE"]).read_text()


def copy_all_but_a_layer(caches, num_blocks, copies):
    caches = list(caches)
    skipped = caches[len(caches) // 2].unflatten(0, (num_blocks, -1))
    targets = [target for _, target in copies]
    before = skipped[targets]
    copy_kv_cache_blocks_inplace(caches, num_blocks, copies)
    if fault() == "a copy skips a layer":
        skipped[targets] = before


def is_full_attention(manager):
    return manager.get_num_skipped_tokens(sys.maxsize) == 0


def wait_for_mamba_alone(pool, managers):
    """Before 0.36.0, only Mamba's hit waited for a block that the step writes."""

    def waits(blocks, hit):
        return bool(blocks) and type(pool).is_block_unmaterialized(pool, blocks[-1])

    pool.is_block_unmaterialized = lambda block: False
    for manager in managers:
        if not is_full_attention(manager):
            manager.has_unmaterialized_hit = waits


class Faulty(Scheduler):
    def schedule(self, *args, **kwargs):
        managers = self.kv_cache_manager.coordinator.single_type_managers
        if fault() == "a copy skips a layer":  # The worker shares this process.
            runner = sys.modules["vllm.v1.worker.cpu.standalone_model_runner"]
            runner.copy_kv_cache_blocks_inplace = copy_all_but_a_layer
        if fault() == "a copy doesn't wait":
            wait_for_mamba_alone(self.kv_cache_manager.block_pool, managers)
        output = super().schedule(*args, **kwargs)
        if fault() == "no copies":
            output.kv_cache_block_copies = None
        for request in output.scheduled_new_reqs:
            for manager, table in zip(managers, request.block_ids, strict=True):
                self._damage(table, manager, request.num_computed_tokens)
        return output

    def _damage(self, table, manager, hit):
        last = hit // manager.block_size - 1
        if fault() == "a block off by one" and is_full_attention(manager) and last > 0:
            table[last] = table[last - 1]
        first_read = manager.get_num_skipped_tokens(hit)
        if fault() == "a null block at the window's edge" and first_read:
            table[first_read // manager.block_size] = NULL_BLOCK
