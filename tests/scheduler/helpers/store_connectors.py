"""What the scheduler side of Mooncake's store decides, without its transport."""

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

from kvpatch.sim.capabilities import parameters
from kvpatch.sim.connectors import mooncake

Key = tuple[int, int]
"""A stored page: its group, and the prefix length whose hash names it."""


class MooncakeIndex:
    """Mooncake's decisions for one request: what it saves, hits and loads."""

    def __init__(self, scheduler: Any, hashes: Sequence[bytes]) -> None:
        self._hashes = hashes
        self._unit: int = scheduler.hash_block_size
        cache = scheduler.kv_cache_config
        cls = mooncake("coordinator").MooncakeStoreCoordinator
        sizes = scheduler.block_size, self._unit
        core = scheduler.kv_cache_manager.coordinator
        self._pages: list[int] = [m.block_size for m in core.single_type_managers]
        if hasattr(cls, "from_kv_cache_config"):
            self._store = cls.from_kv_cache_config(cache, scheduler.vllm_config, *sizes)
        else:
            known = vars(cache) | {
                "use_eagle": scheduler.use_eagle,
                "retention_interval": core.retention_interval,
            }
            options = list(parameters(cls))[3:]
            settings = {name: known[name] for name in options if name in known}
            self._store = cls(cache.kv_cache_groups, *sizes, **settings)

    @property
    def is_fine_grained(self) -> bool:
        return self._store.enable_partial_hash_hits

    def saved(self, num_prompt_tokens: int) -> set[Key]:
        """The whole attention pages that a prompt's regular save writes."""
        end = num_prompt_tokens - num_prompt_tokens % self._store.lcm_block_size
        masks = self._store.store_mask(end, 0, num_prompt_tokens)
        return {
            (group, (column + 1) * page)
            for group, (page, mask) in enumerate(zip(self._pages, masks, strict=True))
            for column in range(end // page)
            if mask is None or mask[column]
        }

    def lookup(self, num_tokens: int, stored: Collection[Key]) -> tuple[int, set[Key]]:
        """The hit for a request of `num_tokens`, and the keys that its load gets."""
        exists = {(g, bytes(self._hashes[end // self._unit - 1])) for g, end in stored}
        hit, tails = self._longest_hit(num_tokens, exists)
        masks = self._store.load_mask(self._hashes, hit)
        return hit, {
            (group, end if end < hit else tails.get(group, hit))
            for group, (page, mask) in enumerate(zip(self._pages, masks, strict=True))
            for column, is_loaded in enumerate(mask)
            if is_loaded and (end := (column + 1) * page)
        }

    def _longest_hit(
        self, num_tokens: int, exists: set[tuple[int, bytes]]
    ) -> tuple[int, dict[int, int]]:
        """The hit, and the groups whose last page is loaded under a later key."""
        cls = mooncake("worker").MooncakeStoreWorker
        if not hasattr(cls, "_longest_hit"):  # 0.28.0 loads the hit's own key.
            pool = mooncake("coordinator").ExternalCachedBlockPool(self._unit, exists)
            limit = self._store.align_lookup_length(num_tokens - 1)
            return self._store.find_longest_cache_hit(self._hashes, limit, pool)[1], {}
        worker = SimpleNamespace(
            coord=self._store,
            hash_block_size=self._unit,
            token_dbs=[SimpleNamespace(chunk_size=page) for page in self._pages],
        )
        worker._tail_key_boundaries = cls._tail_key_boundaries.__get__(worker)
        limit = self._store.align_lookup_length(num_tokens)
        result, _ = cls._longest_hit(worker, num_tokens, limit, self._hashes, exists)
        tails = {tail.group_id: tail.num_tokens for tail in result.tail_key_boundaries}
        return result.hit_length, tails
