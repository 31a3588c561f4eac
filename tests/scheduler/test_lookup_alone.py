"""`swa-unit-lookup` with only what it requires, in the seeded scenarios."""

import shutil
import subprocess

import outcomes
import pytest

from kvpatch.series import closure, read_series
from rig import trees


@pytest.mark.slow
@pytest.mark.patch("swa-unit-lookup")
def test_it_adds_no_failure_to_stocks(tree, stock, scenarios, tmp_path):
    pin = trees.pin_of(tree)
    release, series = trees.stock(pin), read_series(pin)
    shutil.copytree(release / "vllm", tmp_path / "vllm")
    for metadata in release.glob("*.egg-info"):
        shutil.copytree(metadata, tmp_path / metadata.name)
    for patch in closure(series, [p for p in series if p.name == "swa-unit-lookup"]):
        command = "git", "apply", "--include=vllm/*", patch.path
        subprocess.run(command, cwd=tmp_path, check=True)

    theirs = stock.map(outcomes.run, scenarios)
    with outcomes.process_on(tmp_path) as alone:
        pairs = list(zip(alone.map(outcomes.run, scenarios), theirs, strict=True))
    assert sum(ours.unit != stocks.unit for ours, stocks in pairs) >= 10
    added = {
        scenario.seed: ours.faults
        for scenario, (ours, stocks) in zip(scenarios, pairs, strict=True)
        if stocks.is_sound and ours.faults.keys() - stocks.faults.keys()
    }
    assert added == {}
