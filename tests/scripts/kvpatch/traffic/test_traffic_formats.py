"""The formats that need no vLLM, as they are published and as users save them."""

import gzip
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpatch.traffic import files, trace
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
@pytest.mark.parametrize("chunk", [1, 1 << 20])
def test_an_array_reads_as_lines_do(load, monkeypatch, save, chunk):
    monkeypatch.setattr(files, "_CHUNK", chunk)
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
    assert "Sub-agents' requests, replayed with their sessions: 2." in found.notes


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
