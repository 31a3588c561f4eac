# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The adaptive `RetentionPolicy`.

What it adds holds at most a fixed share of the pool. It gives up nothing else
that the retention interval keeps until hits are being lost to eviction.
"""
