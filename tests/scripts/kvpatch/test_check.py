"""How `check` reports. tests/scheduler/test_probes.py runs it on real releases."""

import shlex

import pytest
from tiny_vllm import STOCK, install, write

from kvpatch.check import commands
from kvpatch.check.probes import PROBES
from kvpatch.check.probes.registry import (
    Inconclusive,
    Kind,
    Probe,
    Result,
    crash,
    fault,
    require,
)
from kvpatch.check.run import Finding, select_probes
from kvpatch.errors import Exit

CONFIG = """
import dataclasses
CacheConfig = dataclasses.make_dataclass("CacheConfig", {})
"""


def results(run):
    return {(probe["result"], probe["detail"]) for probe in run.json["probes"]}


@pytest.mark.parametrize(
    "source, why",
    [
        ("import no_such_dependency", "No module named 'no_such_dependency'"),
        ("import os; os._exit(0)", "status 0"),
        ("import os; os.kill(os.getpid(), 9)", "status -9"),
    ],
)
def test_a_vllm_that_cannot_be_imported_is_unknown(kvpatch, site, source, why):
    write(site, {"vllm/__init__.py": source})
    run = kvpatch("check", site, "--json")
    assert run.code == Exit.UNKNOWN
    assert len(run.json["probes"]) == len(PROBES)
    ((result, detail),) = results(run)
    assert result == "unknown"
    assert why in detail


def test_a_vllm_that_hangs_is_unknown(kvpatch, site):
    write(site, {"vllm/__init__.py": "import time; time.sleep(60)"})
    run = kvpatch("check", site, "--json", "--timeout", "0.2")
    assert results(run) == {("unknown", "no answer within 0.2 s")}


def test_no_probe_calls_an_empty_vllm_fine(kvpatch, site, env):
    write(site, {"vllm/__init__.py": "print('noise')", "vllm/v1/core/__init__.py": ""})
    run = kvpatch("check", site, "--json", "--python", env[1])
    assert {result for result, _ in results(run)} == {"unknown"}


@pytest.mark.parametrize(
    "fields, result",
    [
        (["block_size", "align_block_size_to_retention"], "present"),
        (["block_size"], "absent"),
        (["other"], "unknown"),
    ],
)
def test_probes_see_the_given_vllm_and_no_other(kvpatch, site, env, fields, result):
    write(env[2], STOCK)
    write(site, {"vllm/__init__.py": "", "vllm/config.py": CONFIG.format(fields)})
    only = ["--only", "align-block-size-to-retention"]
    run = kvpatch("check", site, "--json", "--python", env[1], *only)
    assert [probe["result"] for probe in run.json["probes"]] == [result]
    kvpatch("check", site, "--only", "nothing").refused(Exit.USAGE, "nothing")


@pytest.mark.parametrize(
    "faults, features, exit_code",
    [
        (Result.ABSENT, Result.ABSENT, Exit.OK),
        (Result.ABSENT, Result.UNKNOWN, Exit.UNKNOWN),
        (Result.UNKNOWN, Result.PRESENT, Exit.UNKNOWN),
        (Result.PRESENT, Result.UNKNOWN, Exit.DIFFERS),
    ],
)
def test_exit_codes(kvpatch, site, monkeypatch, faults, features, exit_code):
    found = [
        Finding(p, faults if p.kind is Kind.FAULT else features, "") for p in PROBES
    ]
    monkeypatch.setattr(commands, "run_probes", lambda *args: found)
    run = kvpatch("check", site)
    assert run.code == exit_code
    assert ("patch: same-step-page-copy" in run.out) == (faults is Result.PRESENT)


@pytest.mark.parametrize(
    "answer, code", [(Result.ABSENT, Exit.UNKNOWN), (Result.PRESENT, Exit.DIFFERS)]
)
def test_a_tree_on_which_most_probes_fail_is_not_judged(
    kvpatch, site, monkeypatch, answer, code
):
    def check(*results):
        probe = Probe("garbage", Kind.FAULT, "", ("fix-core",), None)
        found = [Finding(probe, result, "it moved") for result in results]
        monkeypatch.setattr(commands, "run_probes", lambda *args: found)
        return kvpatch("check", site, "--json")

    run = check(answer, Result.UNKNOWN, Result.UNKNOWN)
    assert (run.code, run.json["judged"]) == (code, False)
    assert run.json["verdict"][:2] == [
        "Cannot judge this vLLM: most probes could not run.",
        "2 of 3 probes could not run: it moved",
    ]
    assert check(answer, Result.UNKNOWN).json["judged"]


def test_a_patch_is_named_as_its_series_names_it(kvpatch, site, monkeypatch):
    probe = Probe("stall", Kind.FAULT, "", ("old-pool",), None)
    found = [Finding(probe, Result.PRESENT, "")]
    monkeypatch.setattr(commands, "run_probes", lambda *args: found)
    assert kvpatch("check", site, "--json").json["probes"][0]["patches"] == ["fix-pool"]
    assert "old-pool" not in kvpatch("check", site).out


def test_only_the_expected_error_counts_as_the_fault():
    def answer(error):
        @fault("fix-core")
        def any_fault():
            with crash(AssertionError, refusal=ValueError):
                require(error is not Inconclusive, "the premise fails")
                if error:
                    raise error

        return PROBES.pop().run()[0]

    assert [answer(x) for x in (AssertionError, ValueError, None)] == [
        True,
        False,
        False,
    ]
    with pytest.raises(Inconclusive):
        answer(Inconclusive)


@pytest.mark.parametrize("version", ["1.0.0", "1.0.1.dev2"])
def test_the_verdict_comes_first_and_its_command_cures(
    kvpatch, states, site, monkeypatch, version
):
    install(site, version=version)
    cures = {"stall": "old-pool", "garbage": "fix-core", "stubborn": "elsewhere"}
    found = [
        Finding(Probe(name, Kind.FAULT, "", (patch,), None), Result.PRESENT, "")
        for name, patch in cures.items()
    ]
    monkeypatch.setattr(commands, "run_probes", lambda *args: found)
    cure = kvpatch("check", site, "--json").json["cure"]
    assert kvpatch("check", site).out.splitlines()[1:8] == [
        "Wrong output, with no error: 1 fault (garbage)",
        "Crashes or stalls: 1 fault",
        "Other: 1 fault",
        f"To cure 2 of the 3: {cure}",
        "The series for 1.0.0 doesn't cure: stubborn",
        "",
        "fault  present  garbage",
    ]
    assert kvpatch(*shlex.split(cure)[1:]).code == Exit.OK
    assert states(site) == ["applied", "applied", "absent"]


@pytest.mark.parametrize(
    "version, applied",
    [("1.0.1.dev2", "1.1.0"), ("0.1.dev1+g1234", None)],
    ids=["the pin that is applied", "a build with no tag"],
)
def test_the_cure_for_an_unknown_version_names_the_right_series(
    kvpatch, site, next_pin, monkeypatch, version, applied
):
    install(site, version=version)
    if applied:
        kvpatch("apply", site, "--pin", applied, "--only", "fix-pool")
    probe = Probe("garbage", Kind.FAULT, "", ("fix-core",), None)
    found = [Finding(probe, Result.PRESENT, "")]
    monkeypatch.setattr(commands, "run_probes", lambda *args: found)
    assert kvpatch("check", site, "--json").json["cure"].endswith("--pin 1.1.0")


@pytest.mark.parametrize("seconds", ["inf", "1e30"])
def test_an_endless_timeout_is_none(kvpatch, site, seconds):
    assert kvpatch("check", site, "--timeout", seconds).code == Exit.UNKNOWN


@pytest.mark.parametrize("module", ["__init__", "config"])
def test_a_missing_dependency_is_reported_once(kvpatch, site, module):
    write(site, {"vllm/__init__.py": ""} | {f"vllm/{module}.py": "import gone"})
    out = kvpatch("check", site).out
    assert out.count("No module named 'gone'") == out.count("--python") == 1


def test_a_platform_plugin_is_pointed_out(kvpatch, site, env):
    command = ["check", site, "--python", env[1]]
    assert "--scheduler-cls" not in kvpatch(*command).out
    entry = "[vllm.platform_plugins]\nnpu = vllm_npu:register\n"
    info = "vllm_npu-1.dist-info"
    write(env[2], {f"{info}/entry_points.txt": entry, f"{info}/METADATA": "Name: npu"})
    assert "a platform plugin (npu) may replace" in kvpatch(*command).out


def test_the_scheduler_class_may_be_among_the_flags(kvpatch, site, env, monkeypatch):
    """Even if the model can't be built. A class that can't be imported is no pass."""
    config = "class SchedulerConfig: get_scheduler_cls = None"
    write(site, {"vllm/__init__.py": "", "vllm/config.py": config})
    write(site, {"model/config.json": "{}"})
    command = ["check", site / "model", "--vllm", site, "--python", env[1], "--json"]
    run = kvpatch(*command, "--", "-tp", "2", "--scheduler-cls=gone.Mine")
    assert (run.code, run.json["scheduler_cls"]) == (Exit.UNKNOWN, "gone.Mine")
    assert "No module named 'gone'" in run.json["verdict"][1]


def test_a_patch_has_the_probes_of_the_names_that_it_replaces(patches):
    path = patches / "fix-pool.patch"
    path.write_text(path.read_text().replace("old-pool", "same-step-page-copy"))
    assert select_probes(["fix-pool"]) == select_probes(["same-step-page-copy"])
