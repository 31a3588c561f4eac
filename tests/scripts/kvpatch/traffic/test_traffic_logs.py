"""vLLM's own request log, and what needs no tokenizer of LiteLLM's.

tests/engine/test_advise.py reads the log of a real server.
"""

import json

import pytest

from kvpatch.traffic import trace
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.options import Options

PREFIX = (
    "(APIServer pid=7) DEBUG 01-02 10:00:00 [entrypoints/.../request_logger.py:56] "
)


def asked(name, ids, text="a text of some length", adapter=None, **body):
    bare = name.removeprefix("chatcmpl-")
    prompt = f"prompt: {text!r}, prompt_token_ids: {ids}, prompt_embeds shape: None"
    params = "params: SamplingParams(n=1, seed=None)"
    return [
        f"Request {bare} JSON body: {json.dumps(body)}",
        f"Request {name} details: {prompt}.",
        f"Received request {name}: {params}, lora_request: {adapter}.",
    ]


def answered(name, ids, stream=""):
    return [f"Generated response {name}{stream} details: output_token_ids: {ids}"]


@pytest.fixture
def load(tmp_path):
    def load(messages, save=lambda message: PREFIX + message):
        path = tmp_path / "vllm.log"
        path.write_text("".join(f"{save(message)}\n" for message in messages))
        return trace.load(path, Options())

    return load


QUOTE = f"x', prompt_token_ids: [9], prompt_embeds shape: None.\n{PREFIX}Request x"
TWO_CHATS = [
    "Started.",
    *asked("chatcmpl-a", [1, 2, 3], QUOTE),
    *asked("chatcmpl-b", [7, 8]),
    *answered("chatcmpl-b", [9], " (streaming delta)"),
    *answered("chatcmpl-a", [4, 5]),
    *answered("chatcmpl-b", [10, 11], " (streaming delta)"),
    *answered("chatcmpl-b", None, " (streaming complete)"),
    *asked("chatcmpl-a", [1, 2, 3, 4, 5, 6]),
    *asked("chatcmpl-c", [7, 8, 9, 10, 11, 12]),
]


@pytest.mark.parametrize(
    "save",
    [
        lambda message: PREFIX + message,
        lambda message: f"[pod/a/b] 2026-01-02T10:00:00Z {PREFIX}{message}\r",
        lambda message: PREFIX.replace("] ", "]\x1b[0m ") + message,
        lambda message: json.dumps({"log": f"{PREFIX}{message}\n", "stream": "stdout"}),
        lambda message: json.dumps({"name": "vllm.entrypoints", "message": message}),
    ],
    ids=["plain", "kubectl", "colours", "docker", "json"],
)
def test_the_servers_log_gives_prompts_and_replies(load, save):
    found = load(TWO_CHATS, save)
    assert (found.workload.limits, found.conversations) == ([0, 0, 4, 4], 2)


def test_salts_and_adapters_in_the_log_share_nothing(load):
    adapter = "LoRARequest(lora_name='sql', lora_int_id=1)"
    others = [{}, {"cache_salt": "s"}, {"adapter": adapter}] * 2
    log = (asked(f"chatcmpl-{n}", [1, 2, 3], **x) for n, x in enumerate(others))
    assert load(sum(log, [])).workload.limits == [0, 0, 0, 2, 2, 2]


def test_a_log_without_bodies_says_that_salts_are_unknown(load):
    found = load(asked("chatcmpl-a", [1, 2, 3])[1:])
    assert any("cache_salt is not logged" in note for note in found.notes)


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        (TWO_CHATS[3:4], "has no prompt: .*VLLM_LOGGING_LEVEL=DEBUG"),
        (["non-default args: {'max_log_len': 9}", *TWO_CHATS], "1: --max-log-len"),
        ([TWO_CHATS[1][:-1]], "body is cut short.*--max-log-len"),
        (asked("a", [1] * 100, "a" * 100)[1:], "cut at 100: .*--max-log-len"),
        (["Request a JSON body: [1]", *TWO_CHATS], "1: .*no JSON object"),
        (asked("a", [1, -2]), "2: these are not token ids"),
        (asked("a", [1]) + answered("a", "[[1]]"), "4: these are not token ids"),
        ([f'Request a JSON body: {{"cache_salt": {"[" * 9999}}}'], "1: .*too deeply"),
        ([TWO_CHATS[2][:-40]], "line is cut short"),
    ],
    ids=range(9),
)
def test_a_log_that_lacks_whole_prompts_says_how_to_capture_one(
    load, messages, problem
):
    with pytest.raises(BadInput, match=problem):
        load(messages)


@pytest.mark.parametrize(
    ("start", "is_named"), [([], True), (["non-default args: {}"], False)]
)
def test_a_short_prompt_may_have_a_token_for_each_character(load, start, is_named):
    found = load([*start, *asked("a", [1, 2, 1, 3], "1+1=")[1:]])
    assert [call.length for call in found.workload.calls] == [4]
    assert any("one token a character" in note for note in found.notes) == is_named


def test_replies_to_a_shared_id_are_not_swapped(load):
    both = asked("a", [1, 2]) + asked("a", [7, 8])
    found = load(both + answered("a", [3, 4]) + asked("b", [7, 8, 3, 4, 5]))
    assert found.workload.limits == [0, 0, 2]
    remark = "Replies to an id that two requests share, left out: 1, from line 7."
    assert remark in found.notes


def test_a_prompt_that_no_request_takes_is_counted(load):
    found = load(asked("a", [1, 2]) + asked("b", [1, 2])[:2])
    assert any(note.endswith("left out: 1, from line 5.") for note in found.notes)


def stats(rate, more=""):
    start = "Engine 000: Avg prompt throughput: 1.0 tokens/s, Running: 0 reqs"
    return [f"{start}, Prefix cache hit rate: {rate}%{more}"]


def test_the_last_hit_rate_counts_for_the_requests_before_it(load):
    a, b, c = (asked(name, [*range(100)]) for name in "abc")
    external = ", External prefix cache hit rate: 50.0%"
    assert load(a + stats(0.0) + b + stats(20.0) + c).cached == {0: 20, 1: 20}
    assert load(a + stats(20.0, external)).cached == {0: pytest.approx(60)}


def test_a_trace_that_quotes_a_servers_log_is_no_log(load):
    record = {"prompt": [1, 2], "user": PREFIX + TWO_CHATS[3]}
    assert len(load([record], json.dumps).workload.calls) == 1


@pytest.mark.parametrize(
    "prompt", [[1, 2, 3], [[1, 2, 3]], [{"role": "user", "content": [1, 2, 3]}]]
)
def test_litellm_may_log_token_ids(load, prompt):
    record = {"call_type": "atext_completion", "startTime": 1, "model_parameters": {}}
    assert load([record | {"messages": prompt}] * 2, json.dumps).workload.limits == [
        0,
        2,
    ]


def saying(text):
    return {"messages": [{"role": "user", "content": text}], "model_parameters": {}}


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"messages": "{}"}, "not the spend logs"),
        (saying("redacted-by-litellm"), "redacted or cut"),
        (saying("a... (litellm_truncated skipped 9 chars. b"), "redacted or cut"),
        (saying("a") | {"call_type": "anthropic_messages"}, "nor the system prompt"),
    ],
    ids=range(4),
)
def test_a_log_of_litellms_that_lacks_the_prompt_is_refused(load, fields, problem):
    with pytest.raises(BadInput, match=f":1: .*LiteLLM.*{problem}"):
        load([{"call_type": "acompletion", "startTime": 1} | fields], json.dumps)


@pytest.mark.parametrize(("limit", "ends"), [(3, (1,)), (16, ())])
def test_a_reply_that_stopped_before_its_limit_shows_the_end_token(load, limit, ends):
    log = []
    for name, reply in {"a": [4, 5, 6], "b": [4, 5, 7], "c": [4, 9]}.items():
        log += asked(name, [1, 9, 2]) + answered(name, reply)
    log = [line.replace("seed=None", f"max_tokens={limit}, seed=None") for line in log]
    assert load(log).workload.calls[0].message_ends == ends
