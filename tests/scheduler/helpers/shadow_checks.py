"""Checks of what the scheduler claims, beside those of the KV that a worker reads."""

from collections import Counter

from vllm.distributed.kv_events import (
    MEDIUM_GPU,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
)
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash


class Leak(AssertionError):
    pass


class FalseCommonPrefix(AssertionError):
    pass


class FalseEvent(AssertionError):
    pass


def check_pool_is_free(pool):
    leaked = [b.block_id for b in pool.blocks if b.ref_cnt and not b.is_null]
    if leaked or pool.get_num_free_blocks() != len(pool.blocks) - 1:
        raise Leak(f"blocks {leaked} are held, and {pool.get_num_free_blocks()} free")


def check_common_prefix(scheduler, output):
    """Cascade attention reads these blocks of one request on behalf of them all.

    The last must be one block, after the same tokens. An earlier one may then be a
    duplicate, which the pool doesn't merge.
    """
    for group, count in enumerate(getattr(output, "num_common_prefix_blocks", ())):
        manager, prefixes = scheduler.kv_cache_manager, set()
        span = manager.coordinator.single_type_managers[group].block_size
        for request in scheduler.running if count else ():
            table = manager.get_block_ids(request.request_id)[group]
            hashes = request.block_hashes[: count * span // scheduler.hash_block_size]
            prefixes.add((*table[count - 1 : count], hash(tuple(hashes))))
        if len(prefixes) > 1:
            raise FalseCommonPrefix(f"group {group}'s first {count} are {prefixes}")


class Router:
    """Follows the device's KV events. It need not hear of every block, but one that
    it has heard of must be there to hit, and only such a one may be removed."""

    def __init__(self, engine):
        self.engine = engine
        self.copies = Counter()  # (group, hash as published) -> blocks that have it
        self.keys = {}  # hash as published -> (hash, tokens that it covers)
        engine.scheduler.kv_event_publisher.publish = self.receive

    def receive(self, batch):
        self.engine.verify(self.hear, batch.events)

    def hear(self, events):
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self.copies.clear()
                continue
            for published in event.block_hashes if event.medium == MEDIUM_GPU else ():
                key = event.group_idx, published
                if isinstance(event, BlockStored):
                    self.copies[key] += 1
                elif isinstance(event, BlockRemoved) and self.copies[key]:
                    self.copies[key] -= 1
                else:
                    raise FalseEvent(f"group {key[0]} removes a block never announced")

    def resolve(self, published):
        if published not in self.keys:
            unit = self.engine.scheduler.hash_block_size
            for request in reversed(self.engine.every_request):
                for count, key in enumerate(request.block_hashes, 1):
                    self.keys[maybe_convert_block_hash(key)] = key, count * unit
                if published in self.keys:
                    break
            else:
                raise FalseEvent("a block is announced under no request's hash")
        return self.keys[published]

    def check(self):
        engine, layout = self.engine, self.engine.layout
        self.hear(engine.manager.take_events())
        self.copies = +self.copies
        coordinator = engine.manager.coordinator
        alignment = getattr(engine.cache, "cache_hit_alignment_tokens", None) or (
            engine.scheduler.hash_block_size
            if getattr(coordinator, "enable_partial_hash_hits", False)
            else layout.scheduler_block
        )
        for group, published in self.copies:
            key, position = self.resolve(published)
            if not engine.pool.get_cached_block(key, [group]):
                raise FalseEvent(f"group {group}'s block at {position} is not cached")
            if position % layout.span(layout.groups[group]) and position % alignment:
                raise FalseEvent(f"no hit can end in group {group} at {position}")
