"""vLLM's own request log, and the logs of LiteLLM's that can't be used.

tests/v1/e2e/test_advise.py reads the log of a real server.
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
        (asked("a", [1, 2, 3], "abc")[1:], "cut at 3: .*--max-log-len"),
        ([TWO_CHATS[2][:-40]], "line is cut short"),
    ],
    ids=range(5),
)
def test_a_log_that_lacks_whole_prompts_says_how_to_capture_one(
    load, messages, problem
):
    with pytest.raises(BadInput, match=problem):
        load(messages)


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
