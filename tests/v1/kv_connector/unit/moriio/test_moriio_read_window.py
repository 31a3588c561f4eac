# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
from dataclasses import replace

import pytest

from vllm.distributed.kv_transfer.kv_connector.v1.moriio import moriio_connector
from vllm.utils.math_utils import cdiv

from ..utils import (
    create_request,
    create_scheduler,
    create_vllm_config,
    make_kv_cache_config,
)
from .test_moriio_hma_scheduler import _mamba_group


@pytest.mark.parametrize(
    ("num_tokens", "lookahead", "mamba"),
    [(94, 0, False), (94, 4, False), (96, 4, False), (97, 0, True)],
)
def test_read_puts_each_window_block_at_its_position(
    monkeypatch, num_tokens, lookahead, mamba
):
    monkeypatch.setattr(moriio_connector, "set_role", lambda role: None)
    vllm_config = create_vllm_config(
        kv_connector="MoRIIOConnector",
        kv_connector_extra_config={"read_mode": "true", "host_ip": "127.0.0.1"},
    )
    config = make_kv_cache_config(16, swa_enabled=True, sw_size=32)
    if mamba:
        groups = [*config.kv_cache_groups, _mamba_group()]
        config = replace(config, kv_cache_groups=groups)
    scheduler = create_scheduler(vllm_config, num_blocks=100, kv_cache_config=config)
    scheduler.num_lookahead_tokens = lookahead
    # The prefiller's blocks are named by their position.
    positions = list(range(cdiv(num_tokens - mamba, 16)))
    request = create_request(num_tokens=num_tokens)
    request.kv_transfer_params = {
        "do_remote_prefill": True,
        "transfer_id": "tx",
        "remote_engine_id": "prefill",
        "remote_block_ids": [positions, positions[-3:]] + [[90]] * mamba,
        "remote_host": "127.0.0.1",
        "remote_handshake_port": 6000,
        "remote_notify_port": 6001,
    }
    scheduler.add_request(request)

    output = scheduler.schedule()

    table = output.scheduled_new_reqs[0].block_ids[1]
    metadata = output.kv_connector_metadata
    assert isinstance(metadata, moriio_connector.MoRIIOConnectorMetadata)
    read = metadata.reqs_to_recv[request.request_id]
    assert read.remote_block_ids[1] == positions[-3:]
    assert read.local_block_ids[1] == [table[i] for i in positions[-3:]]
