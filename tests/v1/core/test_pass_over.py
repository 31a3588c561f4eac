# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A request whose hit the current step writes waits alone."""

import pytest
import torch

from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import MambaSpec

from .utils import create_requests, create_scheduler

pytestmark = pytest.mark.cpu_test


@pytest.mark.parametrize(
    "limit, admitted",
    [
        ({}, ["0", "2"]),
        ({"max_num_seqs": 2}, ["0"]),
        ({"num_blocks": 8}, ["0"]),
        ({"max_num_batched_tokens": 24, "max_model_len": 64}, ["0"]),
    ],
)
def test_request_that_waits_for_a_state_is_passed_over(limit, admitted):
    """It does not end admission, and nobody takes its slot, blocks or budget."""
    spec = MambaSpec(block_size=16, shapes=((1, 1),), dtypes=(torch.float32,))
    scheduler = create_scheduler(
        enable_prefix_caching=True,
        mamba_layer_config=MambaManager.layer_config(spec, enable_prefix_caching=True),
        **limit,
    )
    twins = create_requests(2, 20, same_prompt=True)
    for request in (*twins, create_requests(3, 10)[2]):
        scheduler.add_request(request)

    assert list(scheduler.schedule().num_scheduled_tokens) == admitted
    twin = scheduler.schedule().scheduled_new_reqs[0]
    assert (twin.req_id, twin.num_computed_tokens) == ("1", 16)
