"""Hits, stop strings, metrics and the layout's log line, through `vllm serve`."""

import json

import pytest
from cold_and_warm import PIN, UNIT, Client
from prometheus_client.parser import text_string_to_metric_families

from kvpatch.advise import description
from kvpatch.sim import Group
from rig.models import SPECIAL_IDS
from rig.server import Server


@pytest.fixture(scope="module")
def server(start):
    options = {"prefix_match_unit": UNIT, "skip_tokenizer_init": False}
    with start("gemma3", kind=Server, **options) as server:
        yield server


def complete(server, body):
    return json.loads(server.request("/v1/completions", body))


def test_conversation_over_http(server):
    client = Client(server, "serve")
    prompt = client.text(1000)
    reply = client.send(prompt)
    assert client.hit(prompt) == 992
    assert client.hit(prompt + reply + client.text(100)) == 992
    assert client.hit(prompt + client.other_than(reply, 100)) == 992


@pytest.mark.patch("reuse-reply")
def test_a_reply_that_ends_on_a_stop_string_is_reused(server):
    client = Client(server, "stop")
    request = {"prompt": client.text(500), "max_tokens": 200, "seed": 0}
    request |= {"return_token_ids": True, "temperature": 2}
    request["logit_bias"] = dict.fromkeys(range(SPECIAL_IDS), -100)
    (whole,) = complete(server, {**request, "cache_salt": "rehearsal"})["choices"]
    middle = len(whole["text"]) // 2
    stop = whole["text"][middle : middle + 12]

    (choice,) = complete(server, {**request, "stop": stop})["choices"]
    assert choice["stop_reason"] == stop
    assert len(choice["token_ids"]) > 4 * UNIT
    history = request["prompt"] + choice["token_ids"]
    assert client.hit(history + client.text(30)) >= len(history) - UNIT


def counters(server):
    return {
        (sample.name.removeprefix("vllm:prefix_cache_"), sample.labels.get("reason")): (
            sample.value
        )
        for family in text_string_to_metric_families(
            server.request("/metrics").decode()
        )
        for sample in family.samples
        if sample.name.startswith("vllm:prefix_cache_") and "_total" in sample.name
    }


@pytest.mark.slow
@pytest.mark.patch("hit-metrics")
def test_metrics_follow_a_conversation(start):
    """The model has full, sliding and Mamba groups, all with blocks of 128."""
    with start("lfm3", kind=Server, prefix_match_unit=UNIT) as server:
        client = Client(server, "metrics")
        prompt = client.text(1000)
        client.send(prompt)
        before = counters(server)
        assert server.generate([prompt])[0].cached_tokens == 992
        # Later requests may copy more, for the states that the policy keeps.
        copies = "block_copies_total", None
        num_copies = counters(server)[copies] - before[copies]
        branch = prompt[:330] + client.other_than(prompt[330:], 100)
        assert server.generate([branch])[0].cached_tokens == 0
        gained = {key: n - before[key] for key, n in counters(server).items()}
        groups = description.load(server.log()).layout.groups
    assert gained["hits_total", None] == 992
    assert gained["partial_hits_total", None] == 992 - 896
    # A Mamba block of one unit is never hit in part.
    assert num_copies == len(groups) - (PIN != "0.35.0")
    assert gained["recomputed_tokens_total", "no_mamba_state"] == 320
    assert gained["recomputed_tokens_total", "no_window"] == 0
    assert gained["recomputed_tokens_total", "waiting_for_copy"] == 0


@pytest.mark.patch("log-cache-layout")
def test_the_log_gives_the_layout(server):
    layout = description.load(server.log()).layout
    assert set(layout.groups) == {Group("full", 128), Group("swa", 128, 200)}
    assert (layout.unit, layout.retention) == (UNIT, 0)
