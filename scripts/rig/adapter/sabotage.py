"""Breaks vLLM on purpose, to show that the shadow worker notices."""

from dataclasses import replace
from typing import Any
from unittest import mock

from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

from rig.adapter.scheduling import EAGLE_DROP


def unchecked_window() -> Any:
    """A context in which a lookup checks the last page of a window alone."""
    if not EAGLE_DROP:
        return mock.patch.object(
            SlidingWindowManager, "sliding_window_reach", return_value=1
        )
    lookup = SlidingWindowManager.find_longest_cache_hit

    def narrow(kv_cache_spec: Any, **arguments: Any) -> Any:
        spec = replace(kv_cache_spec, sliding_window=2)
        return lookup(kv_cache_spec=spec, **arguments)

    return mock.patch.object(SlidingWindowManager, "find_longest_cache_hit", narrow)
