"""Every upstream test that passes on stock passes on the patched tree."""

from collections.abc import Collection
from pathlib import Path

from kvpatch.files import read_lines
from kvpatch.git import Git
from kvpatch.maintainer.changes import Change, function_of
from kvpatch.series import read_series
from kvpatch.stock import STOCK
from rig import trees
from rig.checks import importers, pytests
from rig.checks.jobs import Result
from rig.checks.pytests import FAILED, PASSED, WHOLE_RUN, Outcomes

SUITES = {
    "core": ["tests/v1/core"],
    "connectors": ["tests/v1/kv_connector/unit"],
    "offload": ["tests/v1/kv_offload", "tests/v1/simple_kv_offload"],
    "beyond": [],  # Found from what the series changes.
}

_UNIT = "tests/v1/kv_connector/unit"

LEFT_OUT = (
    # These start an engine on a published model's weights.
    "tests/v1/core/prefix_cache/test_hybrid_prefix_cache_hit_rate.py",
    "tests/v1/core/test_reset_prefix_cache_e2e.py",
    "tests/v1/core/test_scheduler_e2e.py",
    "tests/v1/simple_kv_offload/test_integration.py",
    f"{_UNIT}/test_example_connector.py::test_shared_storage_connector_hashes",
    f"{_UNIT}/test_kv_cache_ready.py::test_cache_ready_before_first_request",
    f"{_UNIT}/test_lmcache_connector.py::test_engine_shutdown_stops_lmcache_threads",
    f"{_UNIT}/test_multi_connector.py::test_multi_example_connector_consistency",
    f"{_UNIT}/test_multi_connector.py::test_multi_connector_mixed_hma_disables",
    f"{_UNIT}/test_nixl_connector.py::test_abort_timeout_on_prefiller",
    f"{_UNIT}/test_nixl_connector_hma.py::test_fewer_blocks_with_hma",
    f"{_UNIT}/test_nixl_rocm_gpu_mem_diag.py",
    f"{_UNIT}/test_offloading_connector.py",
    # This needs a GPU.
    "tests/v1/kv_offload/cpu/test_gpu_worker.py",
    # This starts many interpreters against a deadline that a busy machine misses.
    "tests/v1/kv_offload/cpu/test_shared_offload_region.py",
    # Twelve cases of 20,000 steps: longer than all the rest together.
    "tests/v1/core/test_priority_scheduler_random.py",
    # These test transports, and give them other hosts' addresses.
    "tests/v1/kv_offload/tiering/p2p",
    "tests/v1/kv_offload/tiering/test_p2p_lifecycle_e2e.py",
    f"{_UNIT}/moriio",
    f"{_UNIT}/test_moriio_*.py",
    f"{_UNIT}/test_mooncake_connector.py",
    f"{_UNIT}/test_mooncake_proxy.py",
    f"{_UNIT}/test_mooncake_transfer_backend.py",
    f"{_UNIT}/test_nixl_push_connector.py",
)


def check(suite: str, stock: Path, patched: Path) -> Result:
    """Run the suite patched; then, on stock, every test that did not pass there."""
    if targets := SUITES[suite]:
        return _run_both(targets, stock, patched)
    return _check_beyond(stock, patched)


def _check_beyond(stock: Path, patched: Path) -> Result:
    """Run the cleared files among those outside the suites that the series reaches."""
    pin = trees.pin_of(stock)
    changed = {
        f for patch in read_series(pin) for f in patch.files if f.startswith("vllm/")
    }
    folders = tuple(f"{folder}/" for suite in SUITES.values() for folder in suite)
    found = [f for f in importers.reached(stock, changed) if not f.startswith(folders)]
    releases, *cleared = read_lines(Path(__file__).with_name("cleared.txt"))
    cleared = cleared if pin.version in releases.split() else []
    targets = [file for file in found if file in cleared]
    for file in found:
        if file not in cleared:
            print(f"reached, but not cleared to run: {file}")
    result = _run_both(targets, stock, patched) if targets else Result()
    result.notes.append(f"{len(targets)} of {len(found)} files")
    return result


def _run_both(targets: list[str], stock: Path, patched: Path) -> Result:
    after = pytests.upstream(patched, targets, LEFT_OUT)
    before = pytests.upstream(
        stock, targets, LEFT_OUT, keep=lambda test: after.get(test) != PASSED
    )
    git = Git(patched)
    edited = Change(git, STOCK, "HEAD").earlier_tests() if git.resolve(STOCK) else []
    return compare(before, after, edited)


def compare(before: Outcomes, after: Outcomes, edited: Collection[str]) -> Result:
    """Judge the patched run. `before` may omit the tests that passed in it."""
    result = Result(passed=len(pytests.having(after, PASSED)))
    if WHOLE_RUN in before or WHOLE_RUN in after or not result.passed:
        result.failures.append("pytest did not run to the end")
    replaced = 0
    for test in pytests.having(before, PASSED):
        if test not in after and function_of(test) in edited:
            replaced += 1
            print(f"replaced by a patch: {test}")
        elif after.get(test) != PASSED:
            now = after.get(test, "missing")
            result.failures.append(f"{test}: passes on stock, {now} when patched")
    both = 0
    for test in pytests.having(after, FAILED):
        if before.get(test) == FAILED:
            both += 1
            print(f"fails on stock too: {test}")
        elif before.get(test) != PASSED:
            result.failures.append(f"{test}: fails when patched")
    counts = {
        "fail on stock too": both,
        "skipped": len(pytests.having(after, pytests.SKIPPED)),
        "replaced by patches": replaced,
    }
    result.notes = [f"{count} {what}" for what, count in counts.items() if count]
    return result
