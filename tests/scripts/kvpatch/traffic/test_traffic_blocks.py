"""The formats of hash ids, as they are published and as users save them."""

import bz2
import gzip
import json
import lzma

import pytest

from kvpatch.traffic import trace as traces
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.options import Options


def read(path, max_reply, block=None, sessions=None, tail=None):
    return traces.load(path, Options(max_reply, block, sessions, None, tail, "own", 0))


def turn(length, ids, **more):
    return {"in": length, "out": 20, "hash_ids": ids, **more}


def session(*turns, **more):
    return {"requests": turns, **more}


def mooncake(length, ids, **more):
    return {"input_length": length, "output_length": 20, "hash_ids": ids, **more}


def text_of(*lines):
    return "".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines)


@pytest.fixture
def load(tmp_path):
    def load(*lines, data=None, **options):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(text_of(*lines).encode() if data is None else data)
        return read(path, 8, **options)

    return load


CHAT = session(turn(150, [1, 2]), turn(300, [1, 2, 3, 4]), turn(140, [1, 9]))
CHAT_LIMITS = [0, 150, 64]


def test_a_session_shares_its_ids_and_the_partial_block_that_it_continues(load):
    workload = load(CHAT).workload
    assert [call.length for call in workload.calls] == [150, 300, 140]
    assert workload.limits == CHAT_LIMITS
    assert {call.reply[1] for call in workload.calls} == {8}


def test_a_follow_up_can_replace_the_end_of_a_prompt(load):
    assert load(CHAT, tail=5).workload.limits == [0, 145, 64]


def test_the_replaced_end_is_read_from_the_blocks_that_follow_ups_lose(load):
    sessions = [
        session(turn(128 + rest, [1, 2]), turn(200, [1, 2 if rest >= 3 else 7, 8]))
        for rest in range(6)
    ]
    assert load(*sessions * 5).tail == 3


@pytest.mark.parametrize(("scope", "shared"), [("local", 0), ("global", 128)])
def test_sessions_share_ids_only_in_global_scope(load, scope, shared):
    lines = (session(turn(64 * n, [*range(n)]), hash_id_scope=scope) for n in (2, 3))
    assert load(*lines).workload.limits == [0, shared]


def test_an_id_after_another_prefix_is_another_block(load):
    trace = load(session(turn(129, [1, 2]), turn(129, [3, 2])))
    assert trace.workload.limits == [0, 0]


def test_sessions_interleave_by_time_and_entries_without_ids_are_skipped(load):
    first = session(turn(64, [1], t=0), {"type": "subagent"}, turn(66, [1], t=9))
    calls = load(first, session(turn(65, [1], t=4))).workload.calls
    assert [call.length for call in calls] == [64, 65, 66]


def test_mooncake_has_global_ids_for_512_tokens_and_for_the_partial_block(load):
    trace = load(
        mooncake(1100, [0, 5, 6], timestamp=30),
        mooncake(700, [0, 1], timestamp=10),
        mooncake(700, [0, 1], timestamp=20),
    )
    assert [call.length for call in trace.workload.calls] == [700, 700, 1100]
    assert trace.workload.limits == [0, 699, 512]


def test_the_block_size_and_the_number_of_lines_can_be_given(load):
    lines = mooncake(32, [0, 1]), mooncake(32, [0, 2]), mooncake(32, [0, 3])
    assert load(*lines, block=16, sessions=2).workload.limits == [0, 16]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: lzma.compress(text.encode()),
        lambda text: gzip.compress(text.encode()),
        lambda text: bz2.compress(text.encode()),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f"\n \n{text}\n".replace("\n", "\r\n").encode(),
        lambda text: text.replace("150", '"150"').replace("300", "300.0").encode(),
    ],
    ids=["xz", "gzip", "bzip2", "bom", "crlf", "spelt-numbers"],
)
def test_the_way_a_trace_is_saved_changes_nothing(load, save):
    assert load(data=save(text_of(CHAT))).workload.limits == CHAT_LIMITS


@pytest.mark.parametrize(
    ("good", "bad", "problem"),
    [
        (CHAT, '{"requests": [', "one JSON object a line"),
        (CHAT, "[1, 2]", "one JSON object a line"),
        (CHAT, mooncake(600, [0, 1]), "`requests`"),
        (CHAT, session(turn(-1, [])), r"requests\[0\].in"),
        (CHAT, session(turn(64, [1]), {"hash_ids": [1]}), r"requests\[1\] needs `in`"),
        (CHAT, session(turn(640, [1, 2])), "2 hash_ids don't fit 640 tokens"),
        (CHAT, session(hash_id_scope="world"), "hash_id_scope"),
        (mooncake(9, [0]), {"input_length": 9, "hash_ids": [0]}, "`output_length`"),
        (mooncake(9, [0]), mooncake(32, [0, 1]), "--trace-block"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(load, good, bad, problem):
    with pytest.raises(BadInput, match=f"trace.jsonl:3: .*{problem}"):
        load(good, "", bad, good)


def test_a_trace_with_no_request_is_refused(load):
    with pytest.raises(BadInput, match="no request with hash_ids"):
        load(session({"in": 5, "out": 5}))


def test_a_cut_archive_is_refused(load):
    with pytest.raises(BadInput, match="trace.jsonl.*ended"):
        load(data=lzma.compress(text_of(CHAT).encode())[:-20])
