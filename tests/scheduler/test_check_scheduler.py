"""`check --scheduler-cls` sees what a plugin's own `schedule()` does."""

import json

import pytest

from kvpatch.cli import main

PLUGIN = """
from vllm.v1.core.sched.scheduler import Scheduler

class Mine(Scheduler):
    def schedule(self, *args, **kwargs):
        output = super().schedule(*args, **kwargs)
        if copies := output.kv_cache_block_copies:
            source, target = copies[0]
            copies.append(type(copies[0])(target, source))
        return output
"""


@pytest.mark.slow
def test_a_fault_of_the_plugins_own_is_found(tree, tmp_path, monkeypatch, capsys):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")
    only = ["--only", "same-step-copy,preempted-step-cached"]
    assert (
        main(["check", str(tree), "--scheduler-cls=plugin.Mine", "--json", *only]) == 1
    )
    report = json.loads(capsys.readouterr().out)
    assert {probe["name"]: probe["result"] for probe in report["probes"]} == {
        "same-step-copy": "present",
        "preempted-step-cached": "absent",
    }
    assert report["cure"] is None
    assert "Probed with plugin.Mine" in report["verdict"][-1]
