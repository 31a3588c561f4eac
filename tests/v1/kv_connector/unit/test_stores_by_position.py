# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A connector from outside vLLM may take slot p of Mamba's block table for the
state at the end of block p."""

from dataclasses import replace

import pytest

from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA

from .utils import (
    MockKVConnector,
    create_request,
    create_scheduler,
    create_vllm_config,
    make_kv_cache_config,
)

pytestmark = pytest.mark.cpu_test


class ExternalConnector(MockKVConnector, SupportsHMA):
    def request_finished_all_groups(self, request, block_ids):
        return False, None


def _make_scheduler(chunked_prefill=True, **extra_config):
    vllm_config = create_vllm_config(
        max_model_len=64,
        kv_connector="ExternalConnector",
        kv_connector_module_path=__name__,
        kv_role="kv_both",
        kv_connector_extra_config={"matched_tokens": 0, "is_async": False}
        | extra_config,
    )
    vllm_config.scheduler_config.enable_chunked_prefill = chunked_prefill
    config = make_kv_cache_config(16, mamba_enabled=True, enable_prefix_caching=True)
    mamba = config.kv_cache_groups[1]
    exporting = mamba.manager_config.replace_params(
        num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=1
    )
    config.kv_cache_groups[1] = replace(mamba, manager_config=exporting)
    return create_scheduler(vllm_config, kv_cache_config=config, hash_block_size=4)


@pytest.mark.parametrize(
    ("extra_config", "chunks"),
    [({}, [32, 8, 2]), ({"stores_by_position": False}, [42])],
)
def test_each_state_ends_a_chunk(extra_config, chunks):
    scheduler = _make_scheduler(**extra_config)
    scheduler.add_request(create_request(num_tokens=42, block_size=4))
    assert [scheduler.schedule().total_num_scheduled_tokens for _ in chunks] == chunks


def test_unchunked_prefill_is_refused():
    with pytest.raises(ValueError, match="Enable chunked prefill"):
        _make_scheduler(chunked_prefill=False)
