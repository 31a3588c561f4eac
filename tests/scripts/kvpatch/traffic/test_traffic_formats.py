"""The formats that need no vLLM, as they are published and as users save them."""

import gzip
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpatch.traffic import files, json_files, trace
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.options import Options


@pytest.fixture
def load(tmp_path):
    def load(*records, data=None, **options):
        path = tmp_path / "trace.jsonl"
        lines = "".join(f"{json.dumps(record)}\n" for record in records)
        path.write_bytes(lines.encode() if data is None else data)
        return trace.load(path, Options(**options))

    return load


def shape(found):
    calls, limits = found.workload.calls, found.workload.limits
    return [(c.length, c.reply_length, n) for c, n in zip(calls, limits, strict=True)]


LOG = [
    {"prompt_token_ids": [1, 2, 3], "output_token_ids": [4, 5]},
    {"prompt_token_ids": [1, 2, 3, 4, 5, 6], "output_token_ids": [7]},
]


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
@pytest.mark.parametrize("chunk", [8, 1 << 20])
def test_an_array_reads_as_lines_do(load, monkeypatch, save, chunk):
    monkeypatch.setattr(json_files, "_PIECE", chunk)
    assert shape(load(data=save(LOG))) == [(3, 2, 0), (6, 1, 4)]


def test_text_needs_a_tokenizer_and_token_ids_need_none(load):
    assert load([1, 2, 3], [1, 2, 4]).workload.limits == [0, 2]
    with pytest.raises(BadInput, match="trace.jsonl:1: .*name the model"):
        load({"prompt": "hello"})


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
    assert (
        "Sub-agents' requests, replayed with their sessions: 2, from line 1."
        in found.notes
    )


def test_sessions_with_clocks_of_their_own_start_one_after_another(load):
    sessions = [{"requests": [turn(64, t, 1) for t in (0, 5, 30)]}] * 2
    assert [c.session for c in load(*sessions).workload.calls] == [0, 0, 1, 1, 0, 1]


@pytest.mark.parametrize("sessions", [1, 2, 4, 9])
def test_sessions_on_one_system_prompt_are_counted_apart(load, sessions):
    """The cue for a reply, 7 8 9, loses its last token once it is answered."""
    log = [
        [*range(100, 400), *[n + 20, 7, 8, 50] * turn, n + 20, 7, 8, 9]
        for turn in (0, 0, 1, 2)
        for n in range(sessions)
    ]
    assert load(*log).conversations == sessions


def nested(depth):
    return {"requests": [nested(depth - 1)] if depth else []}


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ('{"prompt": "' + "a" * (2 << 20), "longer than 1 MiB, the limit"),
        ('{"prompt": ' + "[" * 100_000, "nested too deeply"),
        ("[" * 100_000, "nested too deeply"),
        ('[{"prompt": "' + "a" * (2 << 20), "longer than 1 MiB, the limit"),
        ('[{"prompt": [1]}, {"prompt": [2]', "bad JSON .parse error: premature EOF"),
        ('{"prompt": 5}', "neither text nor token ids"),
        ('{"input_ids": "1 2"}', "is not token ids"),
        ('{"body": [1, 2]}', "body is not a JSON object"),
        ('{"custom_id": "a", "payload": {}}', "the request has none of"),
        ('{"requests": [{"custom_id": "a"}]}', "one a line"),
        (json.dumps(nested(20)), "deeper than 16, the limit"),
        (json.dumps(mooncake(10**12, 0)), "<= 16777216"),
        ('{"text": "hello"}', "a record needs one of `messages`"),
        ('{"messages": [{"content": "hello"}]}', "neither `role` nor `from`"),
        ('{"prompt": [1, -2]}', "neither text nor token ids"),
        ('{"prompt": "a", "time": "01/02/2026"}', "`01/02/2026` is no number"),
        ('{"prompt": "a", "time": NaN}', "`nan` is no number"),
        (json.dumps({"prompt": "a", "time": 10**400}), "is no number"),
        ("PK\3\4\0\0", "bad JSON"),
    ],
    ids=range(19),
)
def test_bad_input_is_refused_with_its_line(load, monkeypatch, data, problem):
    monkeypatch.setattr(files, "MAX_RECORD_MIB", 1)
    with pytest.raises(BadInput, match=f"trace.jsonl:2: .*{problem}"):
        load(data=f"\n{data}".encode())


@pytest.mark.parametrize("indent", [None, 1])
def test_a_bad_record_of_an_array_is_refused_with_its_line(load, indent):
    lines = [json.dumps(record, indent=indent) for record in (*LOG, {"prompt": 5})]
    line = 2 + sum(text.count("\n") + 1 for text in lines[:2])
    with pytest.raises(BadInput, match=f"trace.jsonl:{line}: `prompt`"):
        load(data=("[\n" + ",\n".join(lines) + "\n]").encode())


@pytest.mark.parametrize("start", ["", "["])
@pytest.mark.parametrize(("encoding", "line"), [("cp1251", 3001), ("utf-16", 1)])
def test_text_that_is_not_utf_8_is_refused_with_its_line(load, start, encoding, line):
    text = start + f"[1, 2]{',' * len(start)}\n" * 3000 + '{"prompt": "привет"}'
    with pytest.raises(BadInput, match=f"trace.jsonl:{line}: not UTF-8"):
        load(data=text.encode(encoding))


def test_what_the_reader_of_arrays_changes_is_named(load):
    found = load(data=b'[{"prompt": [1]},\n{"prompt": [1], "cache_salt": "\\ud83d."}]')
    assert any(note.endswith("as `?`: 1, from line 2.") for note in found.notes)


def batch(name, *ids):
    return {"custom_id": name, "url": "/v1/completions", "body": {"prompt": ids}}


def result(name, *ids):
    return {"custom_id": name, "response": {"body": {"choices": [{"token_ids": ids}]}}}


FIRST, SECOND = batch("a", 1, 2), batch("a", 1, 2, 3, 4, 5)


@pytest.mark.parametrize(
    "records",
    [
        [FIRST, result("a", 3, 4), SECOND, result("a", 6, 7, 8)],
        [result("a", 3, 4), FIRST, result("a", 6, 7, 8), SECOND],
    ],
)
def test_batches_that_share_an_id_keep_their_own_replies(load, records):
    assert shape(load(*records)) == [(2, 2, 0), (5, 3, 3)]


def test_a_result_that_two_requests_could_claim_is_refused(load):
    with pytest.raises(BadInput, match=":3: custom_id `a` may mean line 1 or line 2"):
        load(FIRST, SECOND, result("a", 3))


def test_results_that_give_no_reply_are_counted(load):
    failed = {"custom_id": "a", "response": None, "error": {"code": 500}}
    assert set(load(FIRST, failed, result("b", 3)).notes) > {
        "Batch requests that failed, replayed with no reply: 1, from line 2.",
        "Batch results with no request, left out: 1, from line 3.",
    }


def test_a_sample_decodes_only_its_own_records_a_second_time(load, monkeypatch):
    decoded, decode = [], json_files._decoded
    monkeypatch.setattr(
        json_files, "_decoded", lambda x: decoded.append(x) or decode(x)
    )
    found = load(*([n, 1] for n in range(100)), max_requests=10)
    assert (len(found.workload.calls), found.share, len(decoded)) == (10, 0.1, 110)


def test_the_server_would_reject_a_long_prompt_and_end_a_long_reply(load):
    found = load(*LOG, max_model_len=4)
    assert shape(found) == [(3, 1, 0)]
    assert "Prompts of 4 tokens or more, left out: 1, from line 2." in found.notes


@pytest.mark.parametrize(
    "fields",
    [
        {"cached_tokens": 2},
        {"response": {"usage": {"prompt_tokens_details": {"cached_tokens": 2}}}},
        {"response": {"usage": {"input_tokens_details": {"cached_tokens": 2}}}},
        {"response": {"type": "message", "usage": {"cache_read_input_tokens": 2}}},
    ],
)
def test_the_servers_cached_tokens_are_read_in_each_apis_form(load, fields):
    assert load(LOG[0], LOG[1] | fields).cached == {1: 2}


@pytest.mark.parametrize("spelt", [str, float])
def test_token_ids_may_be_spelt_otherwise(load, spelt):
    log = [{key: list(map(spelt, ids)) for key, ids in x.items()} for x in LOG]
    assert shape(load(*log)) == shape(load(*LOG))


@pytest.mark.parametrize(("lasts", "ends"), [("9991", (1, 3)), ("9912", ())])
def test_messages_end_on_the_token_that_most_replies_end_on(load, lasts, ends):
    log = ({"prompt": [5, 9, 6, 9, 7], "output_ids": [8, int(n)]} for n in lasts)
    assert load(*log).workload.calls[0].message_ends == ends


def test_short_conversations_on_a_long_system_prompt_are_sampled_whole(load):
    chats = (
        [*range(600), *[1000 + n] * 40 * turn] for n in range(200) for turn in (1, 2, 3)
    )
    found = load(*chats, max_requests=90)
    assert 30 <= found.conversations <= 33


def test_a_prompt_shorter_than_a_block_may_have_no_id(load):
    assert shape(load(mooncake(9))) == [(9, 5, 0)]
