"""Runs pytest in a forked process, and reads back each test's outcome."""

import gc
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from kvpatch import side
from rig import environment
from rig.checks.jobs import fork
from rig.paths import ROOT

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
# The id under which a run that crashed, or could not start, fails.
WHOLE_RUN = "pytest itself"

Outcomes = dict[str, str]
"""Node id -> outcome. A file that can't be collected appears under its path."""

UPSTREAM_OPTIONS = (
    *("-p", "rig.upstream_plugin", "-p", "no:cacheprovider"),
    # It parses source inside finalizers, which can crash Python 3.11's parser.
    *("-p", "no:unraisableexception"),
    *("-o", "asyncio_default_fixture_loop_scope=function"),
)
_OPTIONS = ("-qrfEs", "--tb=short", "--continue-on-collection-errors", "--durations=15")


# Upstream's conftest.py reaches these, on top of what every job has preloaded.
_CONFTEST_LIBRARIES = (
    "llguidance.hf",
    "msgspec",
    "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
    "opentelemetry.sdk.trace",
    "prometheus_client",
    "ray",
    "setuptools",
    "zmq.asyncio",
)


def warm_up() -> None:
    """Do once what each of many runs of upstream's tests would do again."""
    side.preload(*_CONFTEST_LIBRARIES)
    # For its messages torch notes where each custom op is, by a scan of all modules.
    if utils := sys.modules.get("torch._library.utils"):
        vars(utils)["get_source"] = lambda stacklevel: "vllm"
    gc.freeze()


def ours(tree: Path, *paths: str) -> Outcomes:
    """Run suites of this project against `tree`."""
    return _run(tree, ROOT, [*paths, "-p", "no:cacheprovider", "--timeout=900"], None)


def upstream(
    tree: Path,
    targets: Iterable[str],
    ignore: Iterable[str] = (),
    keep: Callable[[str], bool] | None = None,
) -> Outcomes:
    """Run the tree's own tests: those under `targets` whose id `keep` accepts.

    A selection runs with plain asserts: to rewrite a whole file for the sake of a
    few tests costs more than running them.
    """
    args = [
        *(str(tree / target) for target in targets),
        *(
            f"--deselect={name}" if "::" in name else f"--ignore-glob={tree / name}"
            for name in ignore
        ),
        *(f"--rootdir={tree}", "--timeout=120", "--disable-warnings"),
        f"--assert={'plain' if keep else 'rewrite'}",
        *UPSTREAM_OPTIONS,
    ]
    # Some of them leave files in the working folder.
    with tempfile.TemporaryDirectory() as folder:
        return _run(tree, Path(folder), args, keep)


def having(outcomes: Outcomes, outcome: str) -> list[str]:
    return [test for test, its in outcomes.items() if its == outcome]


class _Recorder:
    """A pytest plugin. It writes as it goes, so that a crash loses nothing."""

    def __init__(self, file: IO[str], keep: Callable[[str], bool] | None) -> None:
        self.file = file
        self.keep = keep

    def record(self, test: str, outcome: str) -> None:
        print(json.dumps([test, outcome]), file=self.file, flush=True)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if self.keep:
            items[:] = [item for item in items if self.keep(item.nodeid)]

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.record(report.nodeid, report.outcome)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.record(report.nodeid, report.outcome)


def _session(tree: Path, cwd: Path, args: list[str], recorder: _Recorder) -> None:
    import pytest

    os.chdir(cwd)
    environment.activate(tree)
    # Importing vLLM makes many objects and little garbage.
    gc.set_threshold(50_000)
    code = pytest.main([*_OPTIONS, *args], [recorder])
    codes = pytest.ExitCode
    if code not in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED):
        raise RuntimeError(f"pytest exited with {code}")


def _run(
    tree: Path, cwd: Path, args: list[str], keep: Callable[[str], bool] | None
) -> Outcomes:
    assert "vllm" not in sys.modules
    print(f"\n=== pytest on {tree}", flush=True)
    with tempfile.TemporaryFile("w+") as file:
        child = fork(_session, tree, cwd, args, _Recorder(file, keep))
        _, status = os.waitpid(child, 0)
        file.seek(0)
        outcomes: Outcomes = {}
        for test, outcome in map(json.loads, file):
            if outcomes.get(test) != FAILED:
                outcomes[test] = outcome
    if status:
        outcomes[WHOLE_RUN] = FAILED
    return outcomes
