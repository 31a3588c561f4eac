# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import pytest
import torch

from tests.v1.kv_connector.unit.offloading_connector.utils import (
    make_kv_cache_group,
    sliding_window_layer,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import (
    get_sliding_window_size_in_chunks,
)

pytestmark = pytest.mark.cpu_test


@pytest.mark.parametrize("window, num_chunks", [(1, 1), (8, 2), (9, 2), (10, 3)])
def test_a_lookup_asks_for_the_chunks_that_a_hit_reads(window: int, num_chunks: int):
    """The window's last token is the first that the request computes itself."""
    page = dict(block_size=4, num_kv_heads=1, head_size=1, dtype=torch.float32)
    layer = sliding_window_layer(**page, sliding_window=window)
    group = make_kv_cache_group(["swa"], layer)

    assert get_sliding_window_size_in_chunks(group, 4) == num_chunks
