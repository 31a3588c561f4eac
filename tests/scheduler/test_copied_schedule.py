"""A plugin's copy of the release's `schedule()` keeps the fixes that lie below it."""

import ast
import functools

import pytest
from vllm.config import SchedulerConfig
from vllm.v1.core.sched import scheduler as module

from kvpatch.check.probes import PROBES
from kvpatch.check.probes.registry import Kind
from kvpatch.series import read_series
from rig import trees

# docs/install.md says what a plugin loses with each of these.
EVERY_RELEASE = {
    "bidirectional-image-split",
    "connector-refused-load",
    "pass-over-waiting-copy",
    "smallest-pool-fits",
    "whole-prompt-state-load",
}
OLDER_RELEASES = {
    "0.30.0": {"partial-hit-stall"},
    "0.29.0": {"deferred-free-preemption"},
    "0.28.0": {
        "clipped-spec-padding",
        "deferred-free-preemption",
        "no-room-deadlock",
        "parked-load-priority",
        "partial-hit-checkpoints",
        "partial-hit-stall",
        "small-budget-stall",
    },
}


@pytest.fixture
def copied_schedule(tree, monkeypatch):
    """Put a subclass with stock's `schedule()` under whichever scheduler is chosen."""
    path = trees.stock(trees.pin_of(tree)) / "vllm/v1/core/sched/scheduler.py"
    body = ast.parse(path.read_bytes()).body
    (stock,) = (n for n in body if getattr(n, "name", None) == "Scheduler")
    (schedule,) = (n for n in stock.body if getattr(n, "name", None) == "schedule")
    methods = {}
    exec(ast.unparse(schedule), vars(module), methods)
    plugin = type("Plugin", (module.Scheduler,), methods)

    @functools.cache
    def over_plugin(chosen):
        if chosen is module.Scheduler:
            return plugin
        return type(chosen.__name__, (chosen, plugin), {})

    choose = SchedulerConfig.get_scheduler_cls
    monkeypatch.setattr(
        SchedulerConfig, "get_scheduler_cls", lambda self: over_plugin(choose(self))
    )


def test_only_the_documented_fixes_are_lost(tree, copied_schedule):
    pin = trees.pin_of(tree)
    names = {patch.name for patch in read_series(pin)}
    lost = {
        patch
        for probe in PROBES
        if probe.kind is Kind.FAULT and names >= set(probe.patches) and probe.run()[0]
        for patch in probe.patches
    }
    assert lost == names & (EVERY_RELEASE | OLDER_RELEASES.get(pin.version, set()))
