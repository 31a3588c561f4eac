"""`kvpatch verify` against `vllm serve`: right ones, and ones that read wrong KV."""

import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cold_and_warm import UNIT

from kvpatch import cli
from kvpatch.errors import Exit
from kvpatch.pins import get_pin
from rig import environment, overlay, trees
from rig.server import Server

# Mamba-2, whose state rounds otherwise in bf16 when a forward pass ends elsewhere.
SMALL_HYBRID = {
    "hybrid_override_pattern": "M*M*",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "mamba_num_heads": 2,
    "ssm_state_size": 16,
}
SLOW = pytest.mark.slow
IS_MAIN_PIN = trees.pin_of(Path(os.environ[overlay.TREE_VARIABLE])) == get_pin()
ONCE = pytest.mark.skipif(not IS_MAIN_PIN, reason="proves the client, on the main pin")
FAULTY = "faulty_scheduler.Faulty"
SHORT = "--length=1"
DOWNLOAD = """
from huggingface_hub import snapshot_download
files = ["*.json", "model.safetensors"]
print(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
"""


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def fault(monkeypatch, tmp_path):
    """The file that names the fault of a server with the scheduler `FAULTY`."""
    path, for_child = tmp_path / "fault", environment.for_child
    path.touch()

    def with_scheduler(*args):
        env = for_child(*args) | {"FAULT_FILE": str(path)}
        env["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).with_name('helpers')}"
        return env

    monkeypatch.setattr(environment, "for_child", with_scheduler)
    return path


@pytest.fixture
def trained(start, fault):
    """Return a function that serves published weights as a window model."""
    # The rig runs offline. This download alone goes out, into the rig's model cache.
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-c", DOWNLOAD]
    folder = subprocess.check_output(command, env=online, text=True)

    def serve(window, block):
        layers = ["sliding_attention", "full_attention"] * 15
        return start(
            Path(folder.strip()),
            kind=Server,
            dtype="bfloat16",
            hf_overrides={"layer_types": layers, "sliding_window": window},
            skip_tokenizer_init=False,
            block_size=block,
            prefix_match_unit=UNIT,
            kv_cache_memory_bytes=1 << 30,
            scheduler_cls=FAULTY,
        )

    return serve


def verify(server, *options):
    """Not through `main`, which only the main thread may call."""
    args = cli.parse(["verify", server.url, *options])
    report = args.run(args)
    print(*report.lines, sep="\n")
    return report


def suspects(report):
    limit, requests = report.fields["limit"], report.fields["requests"]
    return {request["kind"] for request in requests if request["distance"] > limit}


def hybrid(start, dtype, **options):
    options |= {"dtype": dtype, "prefix_match_unit": UNIT}
    return start("nemotronh_swa", config=SMALL_HYBRID, kind=Server, **options)


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param("float32", marks=() if IS_MAIN_PIN else SLOW),
        pytest.param("bfloat16", marks=[SLOW, ONCE]),
    ],
)
def test_right_until_the_copies_are_dropped(start, fault, dtype):
    """As most servers do, this one has a tokenizer and doesn't state its hits."""
    options = {"skip_tokenizer_init": False, "enable_prompt_tokens_details": False}
    with hybrid(start, dtype, scheduler_cls=FAULTY, **options) as server:
        report = verify(server, SHORT)
        assert report.code == Exit.OK
        assert (report.fields["block_size"], report.fields["unit"]) == (128, UNIT)
        resends = [r for r in report.fields["requests"] if r["kind"] == "resend"]
        assert {r["cached_tokens"] for r in resends if r["prompt_tokens"] == 328} == {
            320
        }
        fault.write_text("no copies")
        assert verify(server).code == Exit.DIFFERS


@SLOW
@ONCE
def test_trained_weights_are_right(trained):
    with trained(window=256, block=128) as server:
        report = verify(server)
    assert report.code == Exit.OK
    assert report.fields["covered"]["longest_hit"] > 4096


@SLOW
@ONCE
def test_trained_weights_are_wrong_after_a_damaged_hit(trained, fault):
    with trained(window=2048, block=32) as server:
        for name in (
            "a null block at the window's edge",
            "a copy skips a layer",
            "a block off by one",
        ):
            fault.write_text(name)
            assert verify(server).code == Exit.DIFFERS, name


@SLOW
@ONCE
@pytest.mark.parametrize("dtype, engines", [("float32", 2), ("bfloat16", 1)])
def test_stocks_same_step_burst_is_wrong(
    start, fault, pin, monkeypatch, dtype, engines
):
    monkeypatch.setenv("CPU_VISIBLE_MEMORY_NODES", "0,0")  # One for each engine.
    fault.write_text("a copy doesn't wait")
    with start(
        "lfm2",
        tree=trees.stock(pin),
        kind=Server,
        dtype=dtype,
        prefix_match_unit=UNIT,
        prefix_cache_retention_interval=0,
        data_parallel_size=engines,
        api_server_count=1,
        scheduler_cls=FAULTY,
    ) as server:
        report = verify(server)
    assert (report.code, suspects(report)) == (Exit.DIFFERS, {"burst"})
    assert report.fields["engines"] == engines


@SLOW
@ONCE
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_false_alarm_in_20_runs_under_load(start, dtype):
    """Five run at a time, beside a client whose requests hit and decode."""
    done = threading.Event()

    def load(server):
        rng = random.Random(0)
        text = rng.choices(range(3, 500), k=600)
        while not done.is_set():
            prompt = text[: rng.randrange(600)] + rng.choices(range(3, 500), k=50)
            server.generate([prompt], rng.randrange(1, 60))

    with hybrid(start, dtype) as server, ThreadPoolExecutor(6) as pool:
        loading = pool.submit(load, server)
        try:
            reports = list(
                pool.map(
                    lambda seed: verify(server, SHORT, f"--seed={seed}"), range(20)
                )
            )
        finally:
            done.set()
        loading.result()
    assert [report.fields["verdict"] for report in reports] == ["right"] * 20
