# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
from unittest.mock import MagicMock, patch

import pytest

from vllm.v1.worker.cpu import kv_connector
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

pytestmark = pytest.mark.cpu_test


def test_cpu_runner_flushes_stores_once_and_before_it_copies():
    calls = MagicMock()
    runner = MagicMock(update_requests=calls.copy)
    with (
        patch.object(kv_connector, "get_kv_transfer_group", return_value=calls),
        patch.object(kv_connector.ActiveKVConnector, "_start_load_kv"),
    ):
        runner.kv_connector = kv_connector.ActiveKVConnector(MagicMock(), {})
        step = MagicMock(total_num_scheduled_tokens=0)
        StandaloneCPUModelRunner.execute_model(runner, step)

    order = [c[0] for c in calls.method_calls if c[0] in ("handle_preemptions", "copy")]
    assert order == ["handle_preemptions", "copy"]
