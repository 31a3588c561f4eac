# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A decode step that fills no block skips the caching path."""

import pytest

from tests.v1.core.prefix_cache.test_partial_prefix_cache_hits import (
    make_full_mamba_manager,
)
from tests.v1.core.test_prefix_caching import make_request
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

pytestmark = pytest.mark.cpu_test


def test_decode_caches_only_when_it_fills_a_block(monkeypatch):
    cache_blocks = SingleTypeKVCacheManager.cache_blocks
    lengths = set()

    def record(self, request, *args, **kwargs):
        lengths.add(request.num_computed_tokens)
        cache_blocks(self, request, *args, **kwargs)

    monkeypatch.setattr(SingleTypeKVCacheManager, "cache_blocks", record)
    init_none_hash(sha256)
    manager = make_full_mamba_manager(
        dcp_world_size=1, hash_block_size=16, full_block_size=16, mamba_block_size=16
    )
    request = make_request("chat", [0] * 10, 16, sha256)
    while request.num_tokens < 20:
        manager.allocate_slots(
            request, request.num_tokens - request.num_computed_tokens
        )
        request.num_computed_tokens = request.num_tokens
        request.append_output_token_ids(0)

    assert lengths == {0, 10, 15}
    assert (
        manager.get_num_cached_tokens(make_request("next", [0] * 30, 16, sha256)) == 16
    )
