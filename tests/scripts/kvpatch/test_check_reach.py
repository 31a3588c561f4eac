"""`check MODEL` names only what the deployment can reach."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tiny_vllm import ROOT, write

from kvpatch.check import commands, model, reach
from kvpatch.check.probes import PROBES, needs
from kvpatch.check.probes.registry import Kind, Result
from kvpatch.check.run import Finding
from kvpatch.check.verdict import patches_near, severity_of
from kvpatch.errors import Exit
from kvpatch.pins import get_pin
from kvpatch.series import Severity
from kvpatch.sim import Group, Layout
from rig import environment, trees

FULL, WINDOW, MAMBA = Group("full", 16), Group("swa", 16, 64), Group("mamba", 16)
CONNECTOR_NEEDS = needs.CONNECTORS | {needs.CONNECTOR}
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "num_local_experts": 4,
    "layer_types": ["sliding_attention", "full_attention"],
}


def met(*groups, unit=None, specs=(), cache_dtype="auto", **flags):
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            quantization=None, use_mla=False, is_multimodal_model=False
        ),
        cache_config=SimpleNamespace(cache_dtype=cache_dtype),
        scheduler_config=SimpleNamespace(disable_hybrid_kv_cache_manager=False),
        speculative_config=None,
    )
    args = {
        "kv_transfer_config": None,
        "kv_offloading_size": None,
        "kv_offloading_backend": "native",
        "kv_events_config": None,
        "pipeline_parallel_size": 1,
    }
    found = reach.met_by(
        Layout(groups, unit), specs, config, SimpleNamespace(**args | flags)
    )
    return found - {needs.STANDALONE_CPU}  # Which depends on this machine.


def test_a_plain_deployment_meets_no_need_but_its_layers():
    assert met(FULL) == {needs.CACHING}
    assert met(FULL, WINDOW) == {needs.CACHING, needs.WINDOW, needs.HYBRID}
    assert met(FULL, cache_dtype="fp8") == {needs.CACHING, needs.QUANTIZED}
    strided = SimpleNamespace(block_stride_alignment=16)
    assert met(FULL, specs=[strided]) == {needs.CACHING, needs.OWN_STRIDE}
    assert needs.MAMBA in met(FULL, Group("APluginsManager", 16))


def test_hits_inside_a_block_take_a_unit_or_mamba_beside_other_blocks():
    assert needs.PARTIAL in met(FULL, WINDOW, unit=4)
    assert needs.PARTIAL in met(Group("full", 8), MAMBA)
    assert needs.PARTIAL not in met(FULL, MAMBA)
    assert needs.PARTIAL not in met(Group("full", 8), WINDOW)


@pytest.mark.parametrize(
    "fields, its",
    [
        ({"kv_connector": "NixlPushConnector"}, {needs.NIXL}),
        ({"kv_connector": "LMCacheMPConnector"}, {needs.OTHER_CONNECTOR}),
        ({"kv_connector": "Mine", "kv_connector_module_path": "my"}, needs.CONNECTORS),
        (
            {
                "kv_connector": "MultiConnector",
                "kv_connector_extra_config": {
                    "connectors": [{"kv_connector": "OffloadingConnector"}]
                },
            },
            {needs.OFFLOADING},
        ),
    ],
)
def test_a_connector_reaches_its_own_faults_and_the_shared_ones(fields, its):
    found = met(FULL, kv_transfer_config=SimpleNamespace(**fields))
    assert found & CONNECTOR_NEEDS == its | {needs.CONNECTOR}


def test_nixls_options_are_needs_of_their_own():
    def of_nixl(**fields):
        transfer = SimpleNamespace(kv_connector="NixlConnector", **fields)
        return met(FULL, kv_transfer_config=transfer)

    both_ways = {"bidirectional_kv_xfer": True}
    plain = of_nixl(kv_buffer_device="cuda")
    assert of_nixl(kv_buffer_device="cpu") - plain == {needs.NIXL_HOST_BUFFER}
    assert of_nixl(kv_connector_extra_config=both_ways) - plain == {
        needs.NIXL_READ_BACK
    }


@pytest.mark.parametrize(
    "simple, its", [("0", needs.OFFLOADING), ("1", needs.SIMPLE_OFFLOAD)]
)
def test_the_offloading_size_stands_for_a_connector(monkeypatch, simple, its):
    monkeypatch.setenv("VLLM_USE_SIMPLE_KV_OFFLOAD", simple)
    assert met(FULL, kv_offloading_size=4) & CONNECTOR_NEEDS == {its, needs.CONNECTOR}


@pytest.fixture
def check_window_model(kvpatch, site, monkeypatch):
    """Check a window model with no flags, on a vLLM where every fault is `result`."""

    def check(result):
        served = model.Served("model", None, "a layout", sorted(met(FULL, WINDOW)))
        faults = [Finding(p, result(p), "") for p in PROBES if p.kind is Kind.FAULT]
        monkeypatch.setattr(model, "build", lambda *args: served)
        monkeypatch.setattr(commands, "run_probes", lambda *args: faults)
        return kvpatch("check", "model", "--vllm", site, "--json")

    return check


def test_a_window_model_with_no_flags_is_spared_the_others(check_window_model):
    report = check_window_model(lambda _: Result.PRESENT).json
    aside = {probe["name"]: probe["needs"] for probe in report["set_aside"]}
    assert aside["copy-precedes-flush"] == needs.CONNECTOR
    assert aside["retention-without-caching"] == needs.NO_CACHING
    assert aside["stale-page-padding"] == needs.QUANTIZED
    assert "smallest-pool-lacks-null-block" in [p["name"] for p in report["probes"]]


def test_no_known_wrong_output_is_in_reach_of_a_window_model_with_no_flags():
    plain, severities = met(FULL, WINDOW), patches_near(get_pin())
    reached = [p for p in PROBES if plain.issuperset(p.needs)]
    worst = [p for p in reached if severity_of(p, severities) is Severity.WRONG_OUTPUT]
    assert [p.name for p in worst] == [], "does each state all that it needs?"


def test_a_scheduler_class_that_only_the_built_model_names_is_probed(
    kvpatch, site, monkeypatch
):
    classes = []
    monkeypatch.setattr(model, "build", lambda *_: model.Served("model", "my.Own"))
    monkeypatch.setattr(commands, "run_probes", lambda *a: classes.append(a[-1]) or [])
    report = kvpatch("check", "model", "--vllm", site, "--json").json
    assert classes[-1] == report["scheduler_cls"] == "my.Own"


def test_setting_the_unknown_aside_does_not_make_a_tree_clean(check_window_model):
    reachable = met(FULL, WINDOW).issuperset
    run = check_window_model(
        lambda probe: Result.ABSENT if reachable(probe.needs) else Result.UNKNOWN
    )
    assert (run.code, run.json["judged"]) == (Exit.UNKNOWN, False)


def test_a_real_window_model_reaches_only_what_its_flags_add(tree, tmp_path):
    write(tmp_path, {"config.json": json.dumps(GPT_OSS)})
    done = subprocess.run(
        [sys.executable, "-m", "kvpatch", "check", tmp_path, "--json"]
        + ["--vllm", trees.stock(trees.pin_of(tree))]
        + ["--only", "preempted-step-cached,chunked-local-assert,reply-reused"]
        + ["--", "--scheduling-policy", "priority"],
        cwd=ROOT / "scripts",
        env=environment.for_child(None),
        stdout=subprocess.PIPE,
    )
    report = json.loads(done.stdout)
    assert done.returncode == Exit.DIFFERS
    names = [probe["name"] for probe in report["probes"]]
    assert names == ["preempted-step-cached", "reply-reused"]
    assert report["set_aside"] == [
        {"name": "chunked-local-assert", "needs": needs.CHUNKED}
    ]
