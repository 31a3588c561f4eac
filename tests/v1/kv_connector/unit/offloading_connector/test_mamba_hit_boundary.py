# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import pytest
import torch

from tests.v1.kv_connector.unit.offloading_connector.test_config import (
    _make_mamba_hybrid_kv_cache_config,
    _make_vllm_config,
)
from tests.v1.kv_connector.unit.offloading_connector.utils import (
    MockOffloadingSpec,
    make_kv_cache_group,
    sliding_window_layer,
)
from tests.v1.kv_connector.unit.utils import as_single_stage, create_request
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import (
    build_offloading_config,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import (
    OffloadingConnectorScheduler,
)
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_offload.base import LookupResult, make_offload_key


@pytest.mark.parametrize("short_group", [0, 2], ids=["full", "window"])
def test_hit_ends_on_a_mamba_state(short_group: int):
    """One group lacks tokens 44 to 47, and Mamba has states at 16, 32 and 48."""
    page = dict(block_size=4, num_kv_heads=1, head_size=1, dtype=torch.float32)
    full = make_kv_cache_group(["full"], AttentionSpec(**page))
    window = make_kv_cache_group(
        ["swa"], sliding_window_layer(**page, sliding_window=8)
    )
    cache = _make_mamba_hybrid_kv_cache_config()
    cache.kv_cache_groups = [full, cache.kv_cache_groups[1], window]
    config = _make_vllm_config()
    config.cache_config.prefix_match_unit = 4
    config.speculative_config = None
    spec = MockOffloadingSpec(build_offloading_config(config, as_single_stage(cache)))
    scheduler = OffloadingConnectorScheduler(spec, config, cache)

    request = create_request(num_tokens=50, block_size=4)
    scheduler.on_new_request(request)
    missing = make_offload_key(request.block_hashes[11], short_group)
    spec.manager.lookup.side_effect = lambda key, req_context: (
        LookupResult.MISS if key == missing else LookupResult.HIT
    )
    assert scheduler.get_num_new_matched_tokens(request, 0) == (32, True)
