# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Only a canvas that a causal pass has committed may be prefix cached."""

import pytest

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.diffusion_scheduler import DiffusionScheduler
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from .utils import create_requests, create_scheduler

pytestmark = pytest.mark.cpu_test


@pytest.mark.parametrize("read_only, hit", [(False, 64), (True, 32)])
def test_read_only_canvas_is_not_cached(read_only, hit):
    scheduler = create_scheduler(
        enable_prefix_caching=True,
        diffusion_canvas_length=32,
        scheduler_cls=DiffusionScheduler,
    )
    params = SamplingParams(
        max_tokens=32, extra_args={"diffusion_read_only": read_only}
    )
    (request,) = create_requests(1, 32, sampling_params=params)
    scheduler.add_request(request)
    for emitted in ([], [0] * 32):
        output = ModelRunnerOutput(req_ids=["0"], sampled_token_ids=[emitted])
        scheduler.update_from_output(scheduler.schedule(), output)
        scheduler.update_draft_token_ids(DraftTokenIds(["0"], [[0] * 32]))

    (next_turn,) = create_requests(1, 80, req_ids=["next"])
    assert scheduler.kv_cache_manager.get_num_cached_tokens(next_turn) == hit
    # A KV connector stores by these.
    assert request.block_hashes == next_turn.block_hashes[: hit // 16]
