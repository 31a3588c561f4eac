# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which windows and Mamba states to keep, beyond the retention interval's."""

from collections.abc import Sequence

from vllm.v1.core.single_type_kv_cache_manager import (
    MambaManager,
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request


class RetentionPolicy:
    """Follows each request through the cache. This one, the default, adds nothing.

    A hit needs the sliding windows, the Mamba states and any partial block at its
    end: a *resume point*. A policy caches one with `cache_resume_blocks` of each
    manager, sets its blocks' `claim`, and has `BlockPool.requeue_blocks` promote or
    demote them. `BlockPool.num_evictions` tells it how fast the LRU turns over.
    """

    # Whether lookups should find where a request branches inside a block, even
    # though no Mamba state lies there yet.
    learns_branches = False

    def plan(self, request: Request, hit: int, shared: int) -> None:
        """Set the request's `resume_points` and `keeps_tip_state`. Some group has
        `shared` tokens of it, and all have `hit`. Called at every lookup."""

    def on_admit(self, request: Request, hit: int) -> None:
        """The request has its first blocks. `hit` includes a connector's load."""

    def on_cached(self, request: Request, num_tokens: int) -> None:
        """The managers have cached what they keep of the first `num_tokens`."""

    def on_free(self, request: Request) -> None:
        """The request has ended or been preempted, and still holds its blocks."""

    def reset(self) -> None:
        """The prefix cache is empty."""


def create_retention_policy(
    config: KVCacheConfig, managers: Sequence[SingleTypeKVCacheManager]
) -> RetentionPolicy:
    from vllm.v1.core.retention.adaptive import AdaptivePolicy

    if config.prefix_cache_resume_policy == "adaptive" and any(
        group.prefix_cacheable and isinstance(m, (SlidingWindowManager, MambaManager))
        for group, m in zip(config.kv_cache_groups, managers)
    ):
        return AdaptivePolicy(config, managers)
    return RetentionPolicy()
