# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which windows and Mamba states to keep, beyond the retention interval's."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm.v1.core.single_type_kv_cache_manager import (
    MambaManager,
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request


class Stops(NamedTuple):
    """Where the chunks of a prefill end, each of which leaves a Mamba state."""

    wanted: Sequence[int] = ()
    needless: int | None = None
    """The prompt's last hit boundary, if a state there would be dropped at once."""


class RetentionPolicy:
    """Follows each request through the cache. This one, the default, adds nothing.

    A hit needs the sliding windows, the Mamba states and any partial block at its
    end: a *resume point*. A policy caches one with each manager's
    `cache_resume_point`, and orders its blocks with the pool's `renew_blocks` and
    `release_blocks`.
    """

    # Whether lookups should find where a request branches inside a block, even
    # though no Mamba state lies there yet.
    learns_branches = False

    def get_stops(self, request: Request, num_computed_tokens: int) -> Stops:
        """For a request that is not yet admitted, `num_computed_tokens` is its hit."""
        return Stops()

    def on_admit(self, request: Request, hit: int) -> None:
        """The request has its first blocks. `hit` includes a connector's load."""

    def on_cached(self, request: Request, num_tokens: int) -> None:
        """The managers have cached what they keep of the first `num_tokens`."""

    def on_free(self, request: Request) -> None:
        """The request has ended or been preempted, and still holds its blocks."""

    def reset(self) -> None:
        """The prefix cache is empty."""


def is_adaptive(config: KVCacheConfig) -> bool:
    """Whether the adaptive policy is chosen, and some group has points to keep."""
    return config.prefix_cache_resume_policy == "adaptive" and any(
        group.prefix_cacheable
        and issubclass(group.manager_cls, (SlidingWindowManager, MambaManager))
        for group in config.kv_cache_groups
    )


def create_retention_policy(
    config: KVCacheConfig, managers: Sequence[SingleTypeKVCacheManager]
) -> RetentionPolicy:
    from vllm.v1.core.retention.adaptive import AdaptivePolicy

    if is_adaptive(config):
        return AdaptivePolicy(config, managers)
    return RetentionPolicy()
