"""The main series has three layers, and a fork can stop at any."""

import re

from kvpatch.pins import get_pin
from kvpatch.series import closure, dependents, layers, read_series

SERIES = read_series(get_pin())
BY_NAME = {patch.name: patch for patch in SERIES}
FIXES, FINE_HITS, POLICY = layers(SERIES).values()


def changed_lines(patch):
    """By file under vllm/."""
    files = re.split(r"(?m)^diff --git a/(\S+) .*\n", patch.data.decode())
    return {
        path: len(re.findall(r"(?m)^(?!\+\+\+ |--- )[+-]", diff))
        for path, diff in zip(files[1::2], files[2::2], strict=True)
        if path.startswith("vllm/")
    }


def test_fixes_come_first_and_the_policy_last():
    assert {patch.kind for patch in FIXES} == {"fix"}
    assert {patch.kind for patch in FINE_HITS + POLICY} == {"feature"}
    assert not [patch for patch in FINE_HITS if "resume-points" in patch.name]


def test_skipping_the_first_patch_of_the_policy_skips_just_that_layer():
    assert dependents(SERIES, [POLICY[0].name]) == POLICY


def test_the_window_lookup_is_a_small_pull_request():
    patches = closure(SERIES, [BY_NAME["swa-unit-lookup"]])
    changes = [changed_lines(patch) for patch in patches]
    assert len(patches) <= 4
    assert len(set().union(*changes)) <= 6
    assert sum(sum(files.values()) for files in changes) <= 400


def test_most_of_the_policy_is_in_a_package_of_its_own():
    files = changed_lines(BY_NAME["resume-points"])
    package = [
        n for path, n in files.items() if path.startswith("vllm/v1/core/retention/")
    ]
    assert sum(package) >= 0.8 * sum(files.values())
