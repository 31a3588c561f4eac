"""Each format of trace, as it is published and as users save it."""

import gzip
import json
import os
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpatch.traffic import files, trace
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.options import Options
from kvpatch.traffic.tokenizing import Source
from rig import models


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A token for each character, and one for each of `<user>`, `<end>` and so on."""
    folder = tmp_path_factory.mktemp("tokenizer")
    models.write_tokenizer(folder)
    return Source(str(folder))


@pytest.fixture
def load(tmp_path, source):
    def load(*records, data=None, source=source, **options):
        path = tmp_path / "trace.jsonl"
        lines = "".join(f"{json.dumps(record)}\n" for record in records)
        path.write_bytes(lines.encode() if data is None else data)
        return trace.load(path, Options(**options), source)

    return load


def said(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def answer(text, **more):
    return {"choices": [{"message": {"role": "assistant", "content": text}}], **more}


def shape(found):
    calls, limits = found.workload.calls, found.workload.limits
    return [(c.length, c.reply_length, n) for c, n in zip(calls, limits, strict=True)]


TURNS = "hello", "hi there", "bye", "ciao"
FIRST, SECOND = {"messages": said(*TURNS[:1])}, {"messages": said(*TURNS[:3])}
# <user>hello<end><assistant> is 8 tokens. The reply's <end> has no KV.
CHAT = [(8, 9, 0), (23, 5, 16)]
SHAREGPT = {
    "conversations": [
        {"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(TURNS)
    ]
}
LOG = [
    {"request": FIRST, "response": answer(TURNS[1])},
    {"request": SECOND, "response": answer(TURNS[3])},
]
FORMS = {
    "log": LOG,
    "flat-log": [FIRST | {"response": TURNS[1]}, SECOND | {"response": TURNS[3]}],
    "conversation-ids": [
        x["request"] | {"response": x["response"], "conversation": "c1"} for x in LOG
    ],
    "bodies-as-strings": [{k: json.dumps(v) for k, v in x.items()} for x in LOG],
    "out-of-order": [
        LOG[1] | {"timestamp": "2026-01-01T10:00:00Z"},
        LOG[0] | {"timestamp": "2026-01-01T10:30:00+01:00"},
    ],
    "batch-and-results": [
        {"custom_id": "a", "url": "/v1/chat/completions", "body": FIRST},
        {"custom_id": "e", "url": "/v1/embeddings", "body": {"input": "x"}},
        {"custom_id": "b", "url": "/v1/chat/completions", "body": SECOND},
        {"custom_id": "b", "response": {"body": answer(TURNS[3])}},
        {"custom_id": "a", "response": {"body": answer(TURNS[1])}},
    ],
    "sharegpt": [SHAREGPT],
    "transcript": [{"messages": said(*TURNS)}],
    "growing-transcripts": [{"messages": said(*TURNS[:n])} for n in (2, 4)],
    "responses": [
        {"input": TURNS[0], "output": TURNS[1]},
        {
            "input": [
                m | {"content": [{"type": "input_text", "text": m["content"]}]}
                for m in SECOND["messages"]
            ],
            "output": TURNS[3],
        },
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_one_chat_gives_the_same_requests(load, form):
    assert shape(load(*FORMS[form])) == CHAT


@pytest.mark.parametrize(
    "save",
    [
        lambda records: json.dumps(records).encode(),
        lambda records: json.dumps(records, indent=2).encode("utf-8-sig"),
        lambda records: gzip.compress(json.dumps(records).encode()),
        lambda records: "".join(json.dumps(x, indent=1) for x in records).encode(),
    ],
    ids=["array", "indented-array", "gzip-array", "indented-objects"],
)
@pytest.mark.parametrize("chunk", [1, 1 << 20])
def test_an_array_reads_as_lines_do(load, monkeypatch, save, chunk):
    monkeypatch.setattr(files, "_CHUNK", chunk)
    assert shape(load(data=save(LOG))) == CHAT


def test_a_log_without_replies_says_that_none_is_reused(load):
    found = load(FIRST, SECOND)
    assert found.workload.limits == [0, 8]
    assert "Replies whose text is not in the log, so never reused: 2." in found.notes


def test_a_reply_with_hidden_reasoning_is_not_reused(load):
    usage = {"completion_tokens": 300}
    first = {"request": FIRST, "response": answer(TURNS[1], usage=usage)}
    assert shape(load(first, LOG[1])) == [(8, 300, 0), (23, 5, 8)]


def test_a_reply_that_was_cut_off_has_no_kv_for_its_last_character(load):
    response = answer(TURNS[1])
    response["choices"][0]["finish_reason"] = "length"
    found = load({"request": FIRST, "response": response}, LOG[1])
    assert shape(found) == [(8, 8, 0), (23, 5, 15)]


@pytest.mark.parametrize("key", ["cache_salt", "model"])
@pytest.mark.parametrize("record", [FIRST, {"messages": said(*TURNS[:2])}])
def test_salts_and_adapters_share_nothing(load, record, key):
    found = load(*(record | {key: name} for name in "aba"))
    assert found.workload.limits == [0, 0, 7]


def test_completions_go_through_the_tokenizer_alone(load):
    first = {"prompt": "abc", "response": {"choices": [{"text": "de"}]}}
    assert load(first, {"prompt": ["abcdef", "abx"]}).workload.limits == [0, 5, 2]


def test_images_differ_by_content_and_are_counted_aloud(load):
    def asking(url):
        return {"messages": said([{"type": "image_url", "image_url": {"url": url}}])}

    found = load(asking("data:a"), asking("data:b"), asking("data:a"))
    _, other, same = found.workload.limits
    assert other < same == found.workload.calls[0].length - 1
    assert any(note.startswith("Images") for note in found.notes)


def test_text_needs_a_tokenizer_and_token_ids_need_none(load):
    assert load([1, 2, 3], [1, 2, 4], source=None).workload.limits == [0, 2]
    with pytest.raises(BadInput, match="trace.jsonl:1: .*name the model"):
        load(FIRST, source=None)


def test_a_missing_chat_template_is_not_blamed_on_the_tokenizer(load, source):
    with pytest.raises(BadInput, match="^nowhere.jinja: .*--chat-template"):
        load(FIRST, source=replace(source, chat_template="nowhere.jinja"))


IDS = st.lists(st.integers(0, 1), min_size=1, max_size=6)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=8))
def test_token_ids_share_what_they_have_in_common(tmp_path_factory, sent):
    path = tmp_path_factory.getbasetemp() / "ids.json"
    path.write_text(json.dumps([{"input_ids": p, "output_ids": r} for p, r in sent]))
    computed, expected = [[]], []
    for prompt, reply in sent:
        shared = (os.path.commonprefix([prompt[:-1], text]) for text in computed)
        expected.append((len(prompt), len(reply), max(map(len, shared))))
        computed.append(prompt + reply[:-1])
    assert shape(trace.load(path, Options())) == expected


def mooncake(length, *ids):
    return {"input_length": length, "output_length": 5, "hash_ids": ids}


@pytest.mark.parametrize(
    ("assumed", "limits"),
    [("continued", [0, 600, 700]), ("own", [0, 512, 512]), ("dropped", [0, 511, 512])],
)
def test_mooncake_says_what_it_assumes_of_a_partial_block(load, assumed, limits):
    turns = mooncake(600, 0, 1), mooncake(700, 0, 2), mooncake(1100, 0, 3, 4)
    found = load(*turns, partial_block=assumed)
    assert found.workload.limits == limits
    assert any("last partial block" in note for note in found.notes)


def test_strangers_do_not_continue_each_other_after_a_system_prompt(load):
    lengths = [600, 700, 650, 640, 630, 620, 900]
    found = load(*(mooncake(n, 0, n) for n in lengths))
    assert set(found.workload.limits[1:]) == {512}
    assert len({call.session for call in found.workload.calls}) == len(lengths)


def turn(length, time, *ids):
    return {"in": length, "out": 5, "t": time, "hash_ids": ids}


def test_a_sub_agent_is_replayed_at_its_time(load):
    agent = {"t": 10, "requests": [turn(66, 0, 7), turn(67, 20, 7)]}
    found = load({"requests": [turn(64, 0, 1), agent, turn(65, 15, 1)]})
    assert [call.length for call in found.workload.calls] == [64, 66, 65, 67]
    assert "Sub-agents' requests, replayed with their sessions: 2." in found.notes


def test_sessions_with_clocks_of_their_own_start_one_after_another(load):
    sessions = [{"requests": [turn(64, t, 1) for t in (0, 5, 30)]}] * 2
    assert [c.session for c in load(*sessions).workload.calls] == [0, 0, 1, 1, 0, 1]


def test_a_long_log_is_sampled_by_whole_conversations(load):
    system = {"role": "system", "content": "Be brief."}
    log = [
        {"messages": [system, *said(f"question {n}", "a", "b", "c", "d")[:turns]]}
        for turns in (1, 3, 5)
        for n in range(20)
    ]
    found = load(*log, max_requests=15)
    sessions = [call.session for call in found.workload.calls]
    assert len(set(sessions)) == 5 and sessions == sessions[:5] * 3
    assert found.share == 0.25
    assert "A sample by conversation: 15 of 60 requests." in found.notes


def nested(depth):
    return {"requests": [nested(depth - 1)] if depth else []}


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ('{"prompt": "' + "a" * (2 << 20), "longer than 1 MiB, the limit"),
        ('{"prompt": ' + "[" * 100_000, "limit of about 1,000 levels"),
        (json.dumps(nested(20)), "deeper than 16, the limit"),
        (json.dumps(mooncake(10**12, 0)), "<= 16777216"),
        ('{"text": "hello"}', "a record needs one of `messages`"),
        ('{"messages": [{"content": "hello"}]}', "neither `role` nor `from`"),
        ('{"prompt": [1, -2]}', "neither text nor token ids"),
        ('{"prompt": "a", "time": "01/02/2026"}', "`01/02/2026` is no number"),
        ('{"prompt": "a", "time": NaN}', "`nan` is no number"),
        (json.dumps({"prompt": "a", "time": 10**400}), "is no number"),
        ("PK\3\4\0\0", "not text"),
    ],
    ids=range(11),
)
def test_bad_input_is_refused_with_its_line(load, monkeypatch, data, problem):
    monkeypatch.setattr(files, "MAX_RECORD_MIB", 1)
    with pytest.raises(BadInput, match=f"trace.jsonl:2: .*{problem}"):
        load(data=f"\n{data}".encode())
