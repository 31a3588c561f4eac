# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A platform plugin may replace a manager's `__init__` with the release's."""

import pytest

from vllm.v1.core.single_type_kv_cache_manager import (
    DFlashSlidingWindowManager,
    MambaManager,
)

pytestmark = pytest.mark.cpu_test


@pytest.mark.parametrize(
    "cls, name",
    [
        (DFlashSlidingWindowManager, "_num_loaded_blocks"),
        (MambaManager, "_offered_hashes"),
    ],
)
def test_added_state_needs_no_constructor_and_is_not_shared(cls, name):
    first, second = cls.__new__(cls), cls.__new__(cls)
    getattr(first, name)["key"] = 1

    assert (getattr(first, name), getattr(second, name)) == ({"key": 1}, {})
