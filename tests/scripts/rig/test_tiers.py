"""Which jobs scripts/test and the workflow run for each tier and option."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from rig.checks import cli
from rig.paths import ROOT

FOR_FIXES = {"lint 0.9", "core 0.9", "patches 0.9"} | {
    f"upstream 0.9 {suite}" for suite in ("core", "connectors", "offload", "beyond")
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "patches").mkdir()
    rows = f"# fixes\n1.0 {'0' * 64} full\n0.9 {'1' * 64} fixes\n0.8 {'2' * 64} full\n"
    (tmp_path / "patches/pins").write_text(rows)
    monkeypatch.setenv("KVPATCH_PATCHES", str(tmp_path / "patches"))
    return tmp_path


@pytest.fixture
def jobs_of(project, monkeypatch):
    """Return a function that gives the jobs of a command line, by name."""
    jobs = []
    for name in (
        "bootstrap.enter",
        "environment.preload",
        "checks.pytests.warm_up",
        "trees.stock",
        "trees.patched",
    ):
        monkeypatch.setattr(f"rig.{name}", lambda *args: project)
    monkeypatch.setattr(cli, "SCRATCH", project)
    monkeypatch.setattr(
        cli, "run_all", lambda chosen, *_: (x for x in jobs.extend(chosen) or ())
    )

    def jobs_of(options):
        monkeypatch.setattr(sys, "argv", ["test", *options])
        cli.main()
        return {job.name: job for job in jobs}

    return jobs_of


@pytest.mark.parametrize(
    "options, full, fixes",
    [
        ([], True, set()),
        (["--all"], True, FOR_FIXES),
        (["--pin=0.9"], False, FOR_FIXES),
    ],
)
def test_slow_stages_run_when_asked_for(jobs_of, options, full, fixes):
    names = jobs_of(options)
    assert {name for name in names if "0.9" in name} == fixes
    assert ("e2e 1.0" in names) == ("scripts" in names) == full
    assert ("e2e 0.8" in names) == ("--all" in options)


@pytest.mark.parametrize(
    "options, marks", [([], "not slow"), (["--all"], ""), (["--slow"], "slow")]
)
def test_slow_tests_run_when_asked_for(jobs_of, monkeypatch, options, marks):
    calls = []
    monkeypatch.setattr(cli.pytests, "ours", lambda *args: calls.append(args) or {})
    jobs = jobs_of(options)
    for name in ("scripts", "core 1.0", "e2e 1.0"):
        jobs[name].run()
    assert [args[-2:] for args in calls] == [("-m", marks)] * 3
    assert ("patches 1.0" in jobs) == (marks != "slow")


def test_a_rebased_series_gets_the_quick_checks(jobs_of):
    names = {"lint", "seeds", "upstream core", "own tests", "hits"}
    assert set(jobs_of(["--rebased", "1.0"])) == names


@pytest.mark.parametrize("newest, new", [("1.0", ""), ("1.1", "1.1")])
def test_the_scheduled_workflow_tries_only_a_release_without_a_series(
    project, newest, new
):
    workflow = yaml.safe_load((ROOT / ".github/workflows/upstream.yml").read_text())
    (step,) = [s for s in workflow["jobs"]["newest"]["steps"] if s.get("id")]
    script = f"pip() {{ echo 'vllm ({newest})'; echo 'Available: 1'; }}\n{step['run']}"
    env = os.environ | {"GITHUB_OUTPUT": "output"}
    subprocess.run(["bash", "-ec", script], cwd=project, env=env, check=True)
    assert (project / "output").read_text() == f"version={new}\n"


def test_the_workflow_has_a_job_for_each(project):
    workflow = yaml.safe_load((ROOT / ".github/workflows/test.yml").read_text())
    script = workflow["jobs"]["plan"]["steps"][-1]["run"]
    env = os.environ | {"GITHUB_OUTPUT": "output"}
    subprocess.run(["sh", "-c", script], cwd=project, env=env, check=True)
    options = (project / "output").read_text().removeprefix("options=")
    assert json.loads(options) == ["", "--slow", "--pin 0.9", "--pin 0.8"]
