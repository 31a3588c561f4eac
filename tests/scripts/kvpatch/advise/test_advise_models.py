"""Full-size models' caches, from vLLM's own code, and the command as users run it."""

import json
import subprocess
import sys
from types import SimpleNamespace

import full_size_models
import pytest

from kvpatch.advise import description, reach
from kvpatch.probes import PROBES
from rig import trees
from rig.paths import SCRIPTS, bytecode_dir

# One import of vLLM serves every model, each in a fork.
SHAPES = """
import json, os, sys
from concurrent.futures import ProcessPoolExecutor
from kvpatch.advise import description, model, side, trials
from kvpatch.advise.job import Model

def shape(folder, flags):
    trials.read_flags(Model(folder, flags), strict=True)
    found = trials.build(Model(folder, flags))
    return description.groups_text(found.layout.groups), found.block_bytes

with open(os.dup(1), "w") as out:
    side.import_vllm(sys.argv[1], {}, "gpu")
    model.parse_flags("none", [], strict=True)
    try:
        for folder, *flags in json.loads(sys.argv[2]):
            with ProcessPoolExecutor(1, side.FORK) as fork:
                print(json.dumps(fork.submit(shape, folder, flags).result()), file=out)
    except Exception as error:
        print(json.dumps(repr(error)), file=out)
"""
MTP = '{"method": "mtp", "num_speculative_tokens": 3}'
# A page is the group's layers x block size x KV heads x head size x K and V x bytes.
EXPECTED = {
    ("gemma-3-27b",): (
        "full block=64; swa block=64 window=1024 count=6",
        10 * 64 * 16 * 128 * 2 * 2,
    ),
    ("gpt-oss-20b", "-tp", "2", "--kv-cache-dtype", "fp8"): (
        "full block=64; swa block=64 window=128",
        12 * 64 * 4 * 64 * 2 * 1,
    ),
    ("qwen3.5-27b", "-tp", "2"): (
        "full block=832; mamba block=832 count=3",
        16 * 832 * 2 * 256 * 2 * 2,
    ),
    ("qwen3.5-27b", "--kv-cache-dtype", "fp8", "--speculative-config", MTP): (
        "full block=1600; mamba block=1600 count=3",
        17 * 1600 * 4 * 256 * 2 * 1,
    ),
    ("nemotron-h-8b",): (
        "full block=1088; mamba block=1088 count=6",
        4 * 1088 * 8 * 128 * 2 * 2,
    ),
    ("lfm2-1.2b",): ("full block=64; mamba block=64 count=2", 6 * 64 * 8 * 64 * 2 * 2),
}


@pytest.fixture
def python(monkeypatch, tmp_path):
    for name, value in {
        "PYTHONPATH": SCRIPTS,
        "PYTHONPYCACHEPREFIX": bytecode_dir(),
        "HF_HUB_OFFLINE": 1,
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CACHE_ROOT": tmp_path,
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": 1,
    }.items():
        monkeypatch.setenv(name, str(value))

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_full_size_models_have_their_groups_and_page_bytes(python, tree, tmp_path):
    models = [
        (str(full_size_models.write(name, tmp_path)), *flags)
        for name, *flags in EXPECTED
    ]
    done = python("-c", SHAPES, tree, json.dumps(models))
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert found == [list(shape) for shape in EXPECTED.values()]


def test_a_stock_tree_is_advised_and_left_as_it_was(python, tree, tmp_path):
    stock = trees.stock(trees.pin_of(tree))
    before = {path: path.stat().st_mtime_ns for path in (stock / "vllm").rglob("*")}
    trace = tmp_path / "ids.json"
    trace.write_text(json.dumps([[n] * 1000 for n in (1, 2, 1, 2)]))
    layout = "full block=256; swa block=256 window=300; blocks=200 max_model_len=2048"
    done = python(
        *("-m", "kvpatch", "advise", "--vllm", stock),
        *("--layout", f"KV cache layout: {layout}", "--trace", trace),
    )
    assert done.returncode == 0, done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert any(line.startswith("stock 2,464 1.000 231 ") for line in lines)
    assert any(line.startswith("patched, unit 16 2,016 0.818 7 ") for line in lines)
    assert "The patched rows need `kvpatch apply`." in lines
    assert lines[-1] == "Use: --prefix-match-unit 32"
    assert before == {p: p.stat().st_mtime_ns for p in (stock / "vllm").rglob("*")}


def test_check_sets_aside_what_a_deployment_cannot_reach(python, tree, tmp_path):
    done = python(
        *("-m", "kvpatch", "check", full_size_models.write("lfm2-1.2b", tmp_path)),
        *("--vllm", trees.stock(trees.pin_of(tree)), "--json"),
        *("--only", "preempted-step-cached,chunked-local-assert"),
        *("--", "--scheduling-policy", "priority"),
    )
    found = json.loads(done.stdout)
    assert done.returncode == 1
    assert [probe["name"] for probe in found["probes"]] == ["preempted-step-cached"]
    assert found["set_aside"] == [
        {"name": "chunked-local-assert", "needs": "chunked-local attention"}
    ]


def lacking(text, **flags):
    args = dict.fromkeys(
        ["kv_transfer_config", "kv_offloading_size", "kv_events_config"]
    )
    args = SimpleNamespace(**args | {"pipeline_parallel_size": 1} | flags)
    return reach.lacks(description.load(text).layout, args, False, False)


@pytest.mark.parametrize(
    ("probe", "text", "flags", "need"),
    [
        ("same-step-copy", "full block=16", {}, reach.PARTIAL),
        ("same-step-copy", "full block=16; mamba block=16", {}, None),
        ("offload-stores-reallocated", "full block=16", {}, reach.CONNECTOR),
        (
            "offload-stores-reallocated",
            "full block=16",
            {"kv_offloading_size": 4},
            None,
        ),
        ("a-probe-with-no-entry", "full block=16", {}, None),
    ],
)
def test_a_fault_is_set_aside_only_for_a_need_that_is_lacking(probe, text, flags, need):
    assert reach.missing(probe, lacking(text, **flags)) == need


def test_every_need_belongs_to_a_probe():
    assert set(reach.NEEDS) <= {probe.name for probe in PROBES}
