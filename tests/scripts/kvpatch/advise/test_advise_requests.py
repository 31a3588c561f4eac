"""Logs of text, which vLLM's own API server renders in a side."""

import base64
import json
import socket
from dataclasses import replace
from unittest import mock

import pytest
from a_side import the_side as the_side

from kvpatch import side
from kvpatch.traffic import bodies, rendering, trace
from kvpatch.traffic.files import BadInput
from kvpatch.traffic.options import Options
from kvpatch.traffic.tokenizing import Source
from rig import models

WITH_TOOLS = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning and thinks %}({{ m.reasoning }}){% endif %}"
    "{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}={{ call.function.arguments.x }}"
    "{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A token for each character, and one for each of `<user>`, `<end>` and so on."""
    folder = tmp_path_factory.mktemp("tokenizer")
    models.write_tokenizer(folder)
    return Source(str(folder), ("--chat-template", WITH_TOOLS))


def load_here(*arguments):
    """A fork would import vLLM's renderer anew for each test."""
    with mock.patch.object(side, "map_in_forks", map):
        return trace.load(*arguments)


@pytest.fixture
def load(tmp_path, source, the_side):
    def load(*records, source=source, reader=load_here, **options):
        path = tmp_path / "trace.jsonl"
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        return the_side.submit(reader, path, Options(**options), source).result()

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
    "anthropics-batch": [
        {"custom_id": "a", "params": FIRST},
        {"custom_id": "b", "params": SECOND},
        *(
            {
                "custom_id": name,
                "result": {"message": {"type": "message", "content": x}},
            }
            for name, x in (("b", TURNS[3]), ("a", TURNS[1]))
        ),
    ],
    "reply-only-in-the-next-request": [FIRST, LOG[1]],
    "streamed-reply": [{"request": FIRST, "response": "data: {}"}, LOG[1]],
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


def test_a_log_without_replies_says_where_it_takes_them_from(load):
    found = load(FIRST, SECOND)
    assert found.workload.limits == [0, 16]
    assert found.notes[-2:] == [
        "Replies that are logged only in the next request's history: 1, from line 1.",
        "Replies whose text is not in the log, so never reused: 1, from line 2.",
    ]


def test_a_reply_to_token_ids_may_be_text(load):
    first = {"prompt": [1, 2], "response": {"choices": [{"text": "abc"}]}}
    assert shape(load(first)) == [(2, 4, 0)]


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


def test_a_missing_chat_template_is_not_blamed_on_the_tokenizer(load, source):
    with pytest.raises(BadInput, match="^nowhere.jinja: .*--chat-template"):
        load(FIRST, source=replace(source, flags=("--chat-template", "nowhere.jinja")))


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


SCHEMA = {"type": "object", "properties": {}}
ASK = {"role": "user", "content": "hello"}
SYSTEM = {"role": "system", "content": "Be brief."}
CHAT_CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [
        {
            "id": "1",
            "type": "function",
            "function": {"name": "f", "arguments": '{"x": 5}'},
        }
    ],
}
CHAT_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
CHAT_TURNS = [
    SYSTEM,
    ASK,
    CHAT_CALL,
    {"role": "tool", "tool_call_id": "1", "content": "r"},
]
ITEM = {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"x": 5}'}
ITEMS = [ASK, ITEM, {"type": "function_call_output", "call_id": "1", "output": "r"}]
ITEMS_WITH = {
    "instructions": "Be brief.",
    "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
}
USE = [{"type": "tool_use", "id": "1", "name": "f", "input": {"x": 5}}]
RESULT = [{"type": "tool_result", "tool_use_id": "1", "content": "r"}]
BLOCKS = [
    ASK,
    {"role": "assistant", "content": USE},
    {"role": "user", "content": RESULT},
]
ANTHROPIC_TOOLS = [{"name": "f", "input_schema": SCHEMA}]


def billed(number):
    texts = f"x-anthropic-billing-header: cch={number}", "Be brief."
    return [{"type": "text", "text": text} for text in texts]


def of_litellm(call_type, time, messages, parameters, response=None, **more):
    return {
        "call_type": call_type,
        "status": "success",
        "custom_llm_provider": "anthropic",
        "startTime": time,
        "messages": messages,
        "model_parameters": parameters,
        "response": response,
        **more,
    }


CALLED = {"choices": [{"message": CHAT_CALL}]}
AGENTS = {
    "chat": [
        {"messages": CHAT_TURNS[:2], "tools": CHAT_TOOLS, "response": CALLED},
        {"messages": CHAT_TURNS, "tools": CHAT_TOOLS, "stream": True},
    ],
    "responses": [
        {"request": {"input": "hello"} | ITEMS_WITH, "response": {"output": [ITEM]}},
        {"request": {"input": ITEMS, "stream": True} | ITEMS_WITH},
    ],
    "anthropic": [
        {
            "request": {
                "system": billed(n),
                "messages": BLOCKS[:n],
                "tools": ANTHROPIC_TOOLS,
            },
            "response": {"type": "message", "content": USE} if n == 1 else None,
        }
        for n in (1, 3)
    ],
    "litellm-chat": [
        of_litellm("acompletion", 2.5, CHAT_TURNS, {"tools": CHAT_TOOLS}),
        of_litellm("acompletion", 2, CHAT_TURNS, {}, status="failure"),
        of_litellm("acompletion", 2, CHAT_TURNS, {}, cache_hit=True),
        of_litellm("aembedding", 2, "x", {}),
        of_litellm("completion", 1.5, CHAT_TURNS[:2], {"tools": CHAT_TOOLS}, CALLED),
    ],
    "litellm-responses": [
        of_litellm("aresponses", 1, [ASK], ITEMS_WITH, {"output": [ITEM]}),
        of_litellm("aresponses", 2, ITEMS, ITEMS_WITH),
    ],
    "litellm-anthropic": [
        of_litellm(
            "anthropic_messages",
            n,
            [{"role": "system", "content": billed(n)}, *BLOCKS[:n]],
            {"tools": ANTHROPIC_TOOLS},
            CALLED if n == 1 else None,
        )
        for n in (1, 3)
    ],
}


@pytest.mark.parametrize("form", AGENTS)
def test_every_form_of_a_tool_call_gives_the_same_requests(load, form):
    # [f]<system>Be brief.<end><user>hello<end><assistant>, then f=5<end>, and then the
    # six characters of <tool> with r<end><assistant>.
    found = load(*AGENTS[form])
    assert shape(found) == [(22, 4, 0), (35, 8, 25)]
    assert found.conversations == len({c.session for c in found.workload.calls}) == 1
    assert not any(note.startswith("Fields") for note in found.notes)


@pytest.mark.parametrize("form", ["chat", "responses", "anthropic"])
def test_a_tool_call_is_taken_from_the_request_that_answers_it(load, form):
    first, second = AGENTS[form]
    assert shape(load(first | {"response": None}, second)) == [(22, 4, 0), (35, 8, 25)]


TEXT = {"type": "output_text", "text": TURNS[1], "annotations": []}
SAID = {"type": "message", "id": "m", "role": "assistant", "content": [TEXT]}


def wrapped(name):
    text = f"litellm:custom_llm_provider:hosted_vllm;model_id:7;response_id:{name}"
    return f"resp_{base64.b64encode(text.encode()).decode()}"


@pytest.mark.parametrize("named", [(wrapped, str), (str, wrapped), (wrapped, wrapped)])
def test_litellms_wrapped_id_names_the_same_response(load, named):
    response = {"id": named[0]("resp_1"), "output": [SAID]}
    follows = {"previous_response_id": named[1]("resp_1")}
    found = load(
        of_litellm("aresponses", 1, [ASK], {}, response),
        of_litellm("aresponses", 2, said(TURNS[2]), follows),
    )
    assert found.workload.limits == [0, 16]


def test_a_record_too_deep_for_the_renderer_is_refused_with_its_line(load):
    deep = json.loads("[" * 600 + "]" * 600)
    with pytest.raises(BadInput, match="jsonl:2: .*nested too deeply"):
        load(FIRST, {"messages": said([{"type": "text", "output": deep}])})


def test_a_response_is_continued_by_its_id(load):
    found = load(
        {"input": TURNS[0], "response": {"id": "resp_1", "output": [SAID]}},
        {"input": TURNS[2], "previous_response_id": "resp_1", "output": TURNS[3]},
        {"input": "x", "previous_response_id": "resp_0"},
    )
    assert shape(found)[:2] == CHAT
    assert [call.session for call in found.workload.calls] == [0, 0, 1]
    assert any("that the log lacks, sent alone: 1," in note for note in found.notes)


@pytest.mark.parametrize(("thinks", "reused"), [(True, 21), (False, 8)])
def test_a_reply_is_reused_only_if_the_next_prompt_keeps_its_reasoning(
    load, thinks, reused
):
    reply = {"role": "assistant", "content": TURNS[1], "reasoning": "hmm"}
    switches = {"extra_body": {"chat_template_kwargs": {"thinks": thinks}}}
    first = FIRST | switches | {"response": {"choices": [{"message": reply}]}}
    second = switches | {"messages": [ASK, reply, ASK]}
    assert load(first, second).workload.limits == [0, reused]


def test_what_is_not_read_or_does_not_add_up_is_said(load):
    usage = {"prompt_tokens": 11, "completion_tokens": 9}
    found = load(
        {"request": FIRST | {"toolz": []}, "params": {"tools": CHAT_TOOLS}},
        {"request": FIRST, "response": answer(TURNS[1], usage=usage)},
        FIRST | {"tools": CHAT_TOOLS, "tool_choice": "required"},
        FIRST | {"truncate_prompt_tokens": 5},
    )
    assert [call.length for call in found.workload.calls] == [8, 8, 5]
    notes = "\n".join(found.notes)
    assert "Fields that vLLM would not read: params, toolz." in notes
    assert "says: 1, from line 2. That has 8 tokens, not 11." in notes
    assert "left out: 1. Line 3: tool_choice" in notes


def test_a_log_that_the_server_would_mostly_refuse_is_refused(load):
    forced = FIRST | {"tools": CHAT_TOOLS, "tool_choice": "required"}
    with pytest.raises(BadInput, match="jsonl:2: .* 2 of 3 .*--tool-call-parser"):
        load(FIRST, forced, forced)


def test_names_of_one_served_model_share_their_prompts(load, source):
    source = replace(source, served_names=("a", "b"))
    found = load(*(FIRST | {"model": name} for name in "abc"), source=source)
    assert found.workload.limits == [0, 7, 0]


def test_four_sessions_on_one_system_prompt_are_four_conversations(load):
    log = [
        {"messages": [SYSTEM, *said(f"question {n}", "a", "b")[:turns]]}
        for turns in (1, 3)
        for n in range(4)
    ]
    assert load(*log).conversations == 4


def load_in_forks(*arguments):
    with mock.patch.object(rendering, "_REQUESTS_FOR_A_PROCESS", 1):
        return trace.load(*arguments)


def test_several_processes_render_what_one_does(load):
    log = [FIRST | {"toolz": 1}, *AGENTS["chat"], LOG[1], *AGENTS["anthropic"]]
    assert load(*log, reader=load_in_forks) == load(*log)


def load_with_media(*arguments):
    with mock.patch.object(bodies, "without_media", lambda turns, *_: turns):
        return load_here(*arguments)


def test_no_url_in_a_log_is_opened(load):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        image = {"type": "image", "source": {"type": "url", "url": url}}
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "video_url", "video_url": {"url": url}},
            {"type": "text", "uuid": "1", "audio_url": url},
            {"image_url": url},
        ]
        item = {"type": "input_image", "image_url": url, "detail": "auto"}
        log = [
            *({"messages": said([part])} for part in (*parts, image)),
            {"messages": said([RESULT[0] | {"content": [image]}])},
            {"input": said([item])},
            {"input": [*ITEMS[:2], ITEMS[2] | {"output": [item]}]},
        ]
        assert len(load(*log).workload.calls) == len(log)
        # A medium that was not recognised gets no further.
        with pytest.raises(BadInput, match="vLLM refuses"):
            load(*log, reader=load_with_media)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_messages_end_on_the_tokenizers_end_token(load):
    assert load(SECOND).workload.calls[0].message_ends == (6, 16, 21)
