"""Full-size models' caches, from vLLM's own code, and the command as users run it."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import full_size_models
import pytest
from a_side import ENVIRONMENT
from a_side import on_a_side as on_a_side

from kvpatch.advise import description, trials
from kvpatch.advise.deployment import Deployment
from kvpatch.advise.job import Job, Model
from kvpatch.errors import Exit, KvpatchError
from kvpatch.sim.capabilities import traits
from kvpatch.traffic.calls import Call, Workload
from rig import trees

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


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | ENVIRONMENT
    return subprocess.run(command, env=env, capture_output=True, text=True)


def shape(what):
    with mock.patch.object(trials, "import_vllm"):  # The side has done that.
        return trials.start(Job("", what), patched=True)


# The releases that log their layout. Older ones choose other block sizes.
@pytest.mark.patch("log-cache-layout")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if "-tp" in case else pytest.mark.slow)
        for case in EXPECTED
    ],
    ids=lambda case: " ".join(case[:2]),
)
def test_full_size_models_have_their_groups_and_page_bytes(on_a_side, tmp_path, case):
    name, *flags = case
    found = on_a_side(shape, Model(str(full_size_models.write(name, tmp_path)), flags))
    groups = description.groups_text(found.layout.groups)
    assert (groups, found.block_bytes) == EXPECTED[case]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--config nowhere.yaml", "nowhere.yaml"),
        ("--help", "vllm serve --help"),
        ("-pp 0", "1 or more"),
        ('--kv-transfer-config {"a":1}', "Unexpected keyword"),
    ],
)
def test_bad_serve_flags_are_refused_in_one_line(on_a_side, flags, problem):
    with pytest.raises(KvpatchError, match=problem) as refusal:
        on_a_side(shape, Model("none", flags.split()))
    assert refusal.value.code is Exit.USAGE and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "flags", "blocks"),
    [
        ("", "--num-gpu-blocks-override 999", 999),
        ("block_bytes=1024", "--kv-cache-memory-bytes 1M", 1024),
        ("blocks=7", "--num-gpu-blocks-override 999", 7),
    ],
)
def test_serve_flags_size_a_pool_that_a_layout_leaves_open(
    on_a_side, settings, flags, blocks
):
    layout = description.load(f"full block=16; {settings}")
    what = Model(None, flags.split(), description=layout)
    assert on_a_side(shape, what).blocks == blocks


def shape_without(module, what):
    os.environ["VLLM_CACHE_ROOT"] = what.name  # Where no class was inspected yet.
    sys.modules[module] = None
    return shape(what)


def test_model_code_that_does_not_import_gives_the_cause_and_a_way_on(
    on_a_side, tmp_path
):
    what = Model(str(full_size_models.write("lfm2-1.2b", tmp_path)), [])
    with pytest.raises(KvpatchError, match="models.lfm2.*--layout") as refusal:
        on_a_side(shape_without, "vllm.model_executor.models.lfm2", what)
    assert refusal.value.code is Exit.UNSUPPORTED


def logged(name, ids):
    prompt = f"prompt: None, prompt_token_ids: {ids}, prompt_embeds shape: None"
    return [
        f"Request {name} details: {prompt}.",
        f"Received request {name}: params: SamplingParams(n=1, seed=None).",
    ]


def test_a_servers_log_is_all_that_a_stock_tree_needs(tree, tmp_path):
    stock = trees.stock(trees.pin_of(tree))
    before = {path: path.stat().st_mtime_ns for path in (stock / "vllm").rglob("*")}
    layout = "full block=256; swa block=256 window=300; blocks=200 max_model_len=2048"
    messages = [f"KV cache layout: {layout} unit=16"]
    for name, token in enumerate((1, 2, 1, 2)):
        messages += logged(name, [token] * 1000)
    messages.append(
        "Engine 000: Avg prompt throughput: 1, Prefix cache hit rate: 49.6%"
    )
    log = tmp_path / "vllm.log"
    log.write_text("".join(f"INFO 01-01 10:00:00 [a.py:1] {x}\n" for x in messages))
    arguments = "--vllm", stock, "--trace", log, "--units", "32"
    done = python("-m", "kvpatch", "advise", *arguments)
    assert done.returncode == 0, done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert any(line.startswith("stock 2,464 1.000 231 231 ") for line in lines)
    assert any(line.startswith("patched, unit 16 2,016 0.818 7 7 ") for line in lines)
    assert f"The patched rows need `kvpatch apply {stock}`." in lines
    assert lines[4].endswith("in the log; predicted 49.6% for `patched, unit 16`")
    assert lines[4].startswith("Hits: 49.6% of the tokens of 4 requests")
    assert lines[-1].startswith("Best: patched with --prefix-match-unit 32, at 0.818 ")
    assert before == {p: p.stat().st_mtime_ns for p in (stock / "vllm").rglob("*")}


def hits_behind_a_tier(what):
    found = shape(what)
    layout = replace(found.layout, max_model_len=4100)
    layout = replace(layout, num_blocks=trials.smallest_pool(layout))
    calls = tuple(Call(((token, 3969),), (9, 1)) for token in (1, 2, 3, 4, 1))
    tiers = (trials.Trial(True, layout, pools * layout.num_blocks) for pools in (1, 8))
    hits = [trials.run(Workload("", calls), trial).hits[-1] for trial in tiers]
    connector = trials._deployment.simulator(layout, 999).scheduler.connector
    tier = vars(connector.connector_scheduler.manager)
    return hits, tier.get("_num_chunks") or tier["_num_blocks"], found.tier_bytes


def test_a_tier_has_the_blocks_that_its_bytes_buy(on_a_side, tmp_path):
    name = str(full_size_models.write("gpt-oss-20b", tmp_path))
    what = Model(name, ["-tp", "2", "--kv-offloading-size", "1.5"])
    assert on_a_side(hits_behind_a_tier, what) == ([0, 3968], 999, 3 << 29)


def hits_after_a_reply(what):
    """A reply ends at 1,500, with its last unit at 1,472 and its last page at 832."""
    layout = replace(shape(what).layout, unit=64, max_model_len=4096, num_blocks=100)
    calls = Call(((1, 1000),), (2, 500)), Call(((1, 1000), (2, 500), (3, 99)), (4, 1))
    trials_ = [layout, replace(layout, mamba_block_size=832)]
    return [
        trials.run(Workload("", calls), trials.Trial(True, x, starts_full=False)).hits[
            1
        ]
        for x in trials_
    ]


@pytest.mark.patch("mamba-unit-blocks")
@pytest.mark.parametrize("mamba", [None, 832, 64], ids=["model", "page", "as-logged"])
def test_beside_mamba_a_reply_is_reused_to_its_last_unit(on_a_side, tmp_path, mamba):
    what = Model(str(full_size_models.write("qwen3.5-27b", tmp_path)), ["-tp", "2"])
    if mamba:
        text = f"full block=832; mamba block={mamba} count=3; unit=64"
        what = Model(None, [], description=description.load(text))
    assert on_a_side(hits_after_a_reply, what) == [1472, 960]


def retention_without_the_flag(text):
    traits.retention_setting = False
    os.environ["VLLM_PREFIX_CACHE_RETENTION_INTERVAL"] = "64"
    what = Model(None, [], description=description.load(text))
    layout = Deployment(
        what, SimpleNamespace(max_model_len=None, mamba_block_size=None)
    ).layout
    return layout.retention, os.environ.get("VLLM_PREFIX_CACHE_RETENTION_INTERVAL")


@pytest.mark.parametrize(("given", "retention"), [("", 64), ("retention=dense", None)])
def test_the_retention_variable_fills_in_a_layout_and_reaches_no_replay(
    on_a_side, given, retention
):
    text = f"swa block=16 window=32; {given}"
    assert on_a_side(retention_without_the_flag, text) == (retention, None)


def hit_beside(connector):
    flags = ["--kv-transfer-config", json.dumps({"kv_role": "kv_both"} | connector)]
    layout = description.load("full block=832; mamba block=832")
    return hits_after_a_reply(Model(None, flags, description=layout))[0]


@pytest.mark.patch("offload-unit-blocks")
@pytest.mark.parametrize(
    ("connector", "hit"),
    [
        ({"kv_connector": "OffloadingConnector"}, 1472),
        ({"kv_connector": "ExampleConnector"}, 960),
        ({"kv_connector": "Mine", "kv_connector_module_path": "not_installed"}, 960),
    ],
)
def test_a_connector_may_keep_mambas_page(on_a_side, connector, hit):
    assert on_a_side(hit_beside, connector) == hit
