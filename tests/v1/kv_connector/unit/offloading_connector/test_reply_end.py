# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Offloading beside Mamba blocks of one unit."""

from dataclasses import replace

import pytest

from tests.v1.kv_connector.unit.offloading_connector.test_hybrid_hits import (
    Engine,
    layer,
)
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

pytestmark = pytest.mark.cpu_test

PAGE, UNIT = 32, 4


class ReplyEngine(Engine):
    offloads_prompt_only = False


@pytest.mark.parametrize("window", [None, "swa", "dflash"])
@pytest.mark.parametrize(("kept", "hit"), [(60, 108), (50, 96)])
def test_reply_comes_back_from_the_cpu(window, kept, hit):
    """It hits at its last unit, or at its last page if its ending is changed."""
    mamba = layer("mamba", UNIT)
    lowered = mamba.manager_config.replace_params(page_tokens=PAGE)
    layers = [layer("full", PAGE), replace(mamba, manager_config=lowered)]
    if window:
        layers.append(layer(window, PAGE, PAGE + 16))
    engine = ReplyEngine(layers, prefix_match_unit=UNIT)
    prompt = list(range(1, 51))
    engine.serve(prompt, max_tokens=60)

    assert engine.serve(prompt + [0] * kept + [9] * 20) == hit


@pytest.mark.parametrize(
    ("connector", "settings", "is_supported"),
    [
        ("OffloadingConnector", {}, True),
        ("OffloadingConnector", {"blocks_per_chunk": 2}, False),
        ("OffloadingConnector", {"block_size": PAGE}, False),
        ("SimpleCPUOffloadConnector", {}, True),
    ],
)
def test_which_settings_take_unit_blocks(connector, settings, is_supported):
    config = KVTransferConfig(
        kv_connector=connector, kv_role="kv_both", kv_connector_extra_config=settings
    )
    connector_cls = KVConnectorFactory.get_connector_class(config)
    assert connector_cls.supports_mamba_unit_blocks(config) == is_supported
