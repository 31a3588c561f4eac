"""The main series has three layers, and a fork can stop at any."""

import re

import pytest

from kvpatch.pins import get_pin
from kvpatch.series import closure, read_series

SERIES = read_series(get_pin())
NAMES = [patch.name for patch in SERIES]
BY_NAME = dict(zip(NAMES, SERIES, strict=True))
POLICY = NAMES[NAMES.index("spare-block-tier") :]


def changed_lines(patch):
    """By file under vllm/."""
    files = re.split(r"(?m)^diff --git a/(\S+) .*\n", patch.data.decode())
    return {
        path: len(re.findall(r"(?m)^(?!\+\+\+ |--- )[+-]", diff))
        for path, diff in zip(files[1::2], files[2::2], strict=True)
        if path.startswith("vllm/")
    }


def test_fixes_come_first_and_the_policy_last():
    kinds = [patch.kind for patch in SERIES]
    assert set(kinds[: NAMES.index("swa-unit-lookup")]) == {"fix"}
    assert "fix" not in kinds[NAMES.index("swa-unit-lookup") :]
    assert [
        name for name in NAMES if "resume-points" in name and name not in POLICY
    ] == []


@pytest.mark.parametrize(
    "name",
    ["swa-fine-hits", "attention-only-match-unit", "hit-metrics", "branch-inside-page"],
)
def test_fine_hits_bring_no_policy(name):
    assert not {patch.name for patch in closure(SERIES, [BY_NAME[name]])} & set(POLICY)


def test_the_window_lookup_is_a_small_pull_request():
    patches = closure(SERIES, [BY_NAME["swa-unit-lookup"]])
    changes = [changed_lines(patch) for patch in patches]
    assert len(patches) <= 5
    assert len(set().union(*changes)) <= 6
    assert sum(sum(files.values()) for files in changes) <= 400


def test_the_policy_is_a_small_package_and_an_option():
    files = changed_lines(BY_NAME["resume-points"])
    package = {path for path in files if path.startswith("vllm/v1/core/retention/")}
    assert 0 < sum(files[path] for path in package) <= 600
    assert files.keys() - package == {
        "vllm/config/cache.py",
        "vllm/engine/arg_utils.py",
        "vllm/v1/core/kv_cache_planning.py",
        "vllm/v1/core/retention_policy.py",
        "vllm/v1/kv_cache_interface.py",
    }
