"""Whatever stands in a record's place, it is read or refused with its line."""

import copy
import json

import pytest

from kvpatch.traffic import trace
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.options import Options

ASK = {"role": "user", "content": [{"type": "text", "text": "hello"}]}
USAGE = {"prompt_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
CHOICE = {"message": {"content": "hi"}, "finish_reason": "stop"}
LITELLM = {"call_type": "acompletion", "startTime": 1, "model_parameters": {"n": 1}}
RECORDS = {
    "chat": {
        "time": 1,
        "url": "/v1/chat/completions",
        "request": {"model": "m", "messages": [ASK], "extra_body": {"cache_salt": "s"}},
        "response": {"choices": [CHOICE], "usage": USAGE},
    },
    "responses": {
        "input": [ASK],
        "previous_response_id": "a",
        "response": {"id": "b", "output": [{"type": "reasoning"}]},
    },
    "ids": {"prompt": [[1, 2]], "output_ids": [3], "output_len": 1},
    "completion": {"prompt": [1], "response": {"choices": [{"text": "a"}]}},
    "batch": {"custom_id": "a", "params": {"messages": [ASK], "tools": [{}]}},
    "result": {"custom_id": "a", "result": {"message": {"type": "message"}}},
    "sharegpt": {"conversations": [{"from": "human", "value": "a"}], "tools": [{}]},
    "transcript": {"messages": [ASK, {"role": "assistant", "content": "hi"}]},
    "litellm": LITELLM | {"messages": [ASK], "response": {"id": "resp_a"}},
    "litellm-ids": LITELLM | {"call_type": "text_completion", "messages": [[1]]},
    "litellm-anthropic": LITELLM
    | {"call_type": "anthropic_messages", "messages": [ASK]},
    "session": {"requests": [{"in": 64, "out": 1, "t": 0, "hash_ids": [1]}]},
    "mooncake": {"input_length": 9, "output_length": 1, "hash_ids": [1]},
}
DEEP = "[" * 900 + "]" * 900
ODD = [None, True, -1, 1e400, 10**30, "", "{", [], [[]], [None], {}, {"a": []}, "DEEP"]


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    value = copy.copy(value)
    value[path[0]] = replaced(value[path[0]], path[1:], new)
    return value


@pytest.mark.parametrize("form", RECORDS)
def test_no_value_in_any_place_gives_a_traceback(tmp_path, form):
    path, outcomes = tmp_path / "trace.jsonl", set()
    for place in list(places(RECORDS[form]))[1:]:
        for odd in ODD:
            line = json.dumps(replaced(RECORDS[form], place, odd))
            path.write_text(line.replace('"DEEP"', DEEP))
            try:
                outcomes.add(len(trace.load(path, Options()).workload.calls))
            except BadInput as refusal:
                assert ".jsonl:1: " in str(refusal) or "no request" in str(refusal)
                outcomes.add("refused")
    assert "refused" in outcomes
