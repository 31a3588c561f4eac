"""`kvpatch verify` against `vllm serve`: right ones, and two that read wrong KV."""

import os
import random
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


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def verify(server, seed=0):
    """Not through `main`, which only the main thread may call."""
    args = cli.parse(["verify", server.url, "--length=160", f"--seed={seed}"])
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
def test_right_until_the_copies_are_dropped(start, monkeypatch, tmp_path, dtype):
    """As most servers do, this one has a tokenizer and doesn't state its hits."""
    for_child = environment.for_child

    def with_scheduler(*args):
        env = for_child(*args) | {"DROP_COPIES_WHILE": str(tmp_path / "drop")}
        env["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).parent}"
        return env

    monkeypatch.setattr(environment, "for_child", with_scheduler)
    options = {"skip_tokenizer_init": False, "enable_prompt_tokens_details": False}
    options["scheduler_cls"] = "copyless_scheduler.Copyless"
    with hybrid(start, dtype, **options) as server:
        report = verify(server)
        assert report.code == Exit.OK
        assert (report.fields["block_size"], report.fields["unit"]) == (128, UNIT)
        resends = [r for r in report.fields["requests"] if r["kind"] == "resend"]
        assert [r["cached_tokens"] for r in resends if r["prompt_tokens"] == 328] == [
            320
        ]
        (tmp_path / "drop").touch()
        assert verify(server).code == Exit.DIFFERS


@SLOW
@ONCE
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_stocks_same_step_burst_is_wrong(start, pin, dtype):
    options = {"prefix_match_unit": UNIT, "prefix_cache_retention_interval": 0}
    with start("lfm2", tree=trees.stock(pin), kind=Server, dtype=dtype, **options) as s:
        report = verify(s)
    assert (report.code, suspects(report)) == (Exit.DIFFERS, {"burst"})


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
            reports = list(pool.map(lambda seed: verify(server, seed), range(20)))
        finally:
            done.set()
        loading.result()
    assert [report.fields["verdict"] for report in reports] == ["right"] * 20
