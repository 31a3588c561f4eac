"""`kvpatch advise` predicts what the real engine builds and what the server hits."""

import json
import random
import re
import string
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from cold_and_warm import UNIT

from kvpatch.advise import description
from kvpatch.traffic import trace
from kvpatch.traffic.options import Options
from rig import environment, kernels, models, trees
from rig.engine import OPTIONS
from rig.server import Server

MEMORY = OPTIONS["kv_cache_memory_bytes"]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
REPLY_TOKENS = 45
OURS = f"patched, unit {UNIT}"


def advise(tree, model, *arguments, flags=()):
    arguments = models.build(model), "--device", "cpu", *arguments
    flags = "--dtype=float32", f"--kv-cache-memory-bytes={MEMORY}", *flags
    return run_advise(tree, *arguments, "--", "--enable-prefix-caching", *flags)


def run_advise(tree, *arguments):
    command = [sys.executable, "-m", "kvpatch", "advise", "--json", "--vllm", tree]
    command += ["--units", UNIT, *arguments]
    done = subprocess.run(
        list(map(str, command)),
        env=environment.for_child(tree, kernels.build(trees.pin_of(tree))),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Chat:
    """A client of one API. A turn is a question, or a call and its result."""

    path = "/v1/chat/completions"

    def __init__(self, system):
        self.system, self.turns = system, []

    def ask(self, text):
        self.turns.append({"role": "user", "content": text})

    def use_tool(self, name, path, result):
        function = {"name": "read", "arguments": json.dumps({"path": path})}
        call = {"id": name, "type": "function", "function": function}
        self.turns[-1] = self.turns[-1] | {"tool_calls": [call]}
        self.turns.append({"role": "tool", "tool_call_id": name, "content": result})

    def body(self):
        function = {"name": "read", "parameters": SCHEMA}
        return {
            "messages": [{"role": "system", "content": self.system}, *self.turns],
            "tools": [{"type": "function", "function": function}],
            "max_tokens": REPLY_TOKENS,
        }

    def hear(self, response):
        """Return the prompt's tokens, and those that were cached."""
        text, usage = response["choices"][0]["message"]["content"], response["usage"]
        self.turns.append({"role": "assistant", "content": text})
        details = usage["prompt_tokens_details"] or {}
        return usage["prompt_tokens"], details.get("cached_tokens", 0)


class Responses(Chat):
    path = "/v1/responses"

    def use_tool(self, name, path, result):
        call = {"name": "read", "arguments": json.dumps({"path": path})}
        self.turns += [
            {"type": "function_call", "call_id": name, **call},
            {"type": "function_call_output", "call_id": name, "output": result},
        ]

    def body(self):
        return {
            "instructions": self.system,
            "input": list(self.turns),
            "tools": [{"type": "function", "name": "read", "parameters": SCHEMA}],
            "max_output_tokens": REPLY_TOKENS,
        }

    def hear(self, response):
        self.turns += [item | {"status": "completed"} for item in response["output"]]
        usage = response["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


class Anthropic(Chat):
    path = "/v1/messages"

    def use_tool(self, name, path, result):
        use = {"type": "tool_use", "id": name, "name": "read", "input": {"path": path}}
        said = self.turns.pop()
        self.turns.append(said | {"content": [*said["content"], use]})
        self.ask([{"type": "tool_result", "tool_use_id": name, "content": result}])

    def body(self):
        texts = f"x-anthropic-billing-header: cch={len(self.turns)}", self.system
        return {
            "system": [{"type": "text", "text": text} for text in texts],
            "messages": list(self.turns),
            "tools": [{"name": "read", "input_schema": SCHEMA}],
            "max_tokens": REPLY_TOKENS,
        }

    def hear(self, response):
        self.turns.append({"role": "assistant", "content": response["content"]})
        usage = response["usage"]
        total = sum(usage[key] for key in usage if key.endswith("input_tokens"))
        return total, usage.get("cache_read_input_tokens", 0)


def converse(server):
    """Yield each exchange of four clients, two of which share a system prompt."""
    letters = random.Random(0)

    def text(least=30, most=200):
        return "".join(
            letters.choices(string.ascii_letters, k=letters.randint(least, most))
        )

    systems = [text(300, 400) for _ in range(3)]
    kinds = Chat, Responses, Anthropic, Chat
    clients = [kind(systems[n % 3]) for n, kind in enumerate(kinds)]
    for turn in range(5):
        for client in clients:
            if turn == 4:  # Another question takes the last one's place.
                del client.turns[-2:]
            if turn in (1, 2):
                client.use_tool(f"call{turn}", text(5, 9), text())
            else:
                client.ask(text())
            request = client.body() | {"model": "tiny", "temperature": 0}
            response = json.loads(server.request(client.path, request))
            yield {"request": request, "response": response}, client.hear(response)


def write_tokenizer(folder):
    """Only `<end>` is special, so that a reply's text lacks none of its tokens."""
    models.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] = token["content"] == "<end>"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    config["chat_template"] = TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def log_with_last_hit_rate(server):
    for _ in range(600):
        log = server.log()
        last_request = log.rindex("Received request")
        # Of two lines, the second began its interval after that request.
        if log.count("Prefix cache hit rate", last_request) > 1:
            break
        time.sleep(0.1)
    return log


@pytest.fixture(
    scope="module", params=["gemma3", pytest.param("nemotronh", marks=pytest.mark.slow)]
)
def served(request, start, tmp_path_factory):
    """What one server did, as a gateway's log and as its own."""
    folder = tmp_path_factory.mktemp("served")
    write_tokenizer(folder)
    options = {"prefix_match_unit": UNIT, "skip_tokenizer_init": False}
    options |= {"tokenizer": folder, "served_model_name": "tiny"}
    options |= {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    options |= {"enable_log_requests": True, "enable_log_outputs": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_LOGGING_LEVEL", "DEBUG")
        patch.setenv("VLLM_LOG_STATS_INTERVAL", "1")
        with start(request.param, kind=Server, **options) as server:
            log, counts = zip(*converse(server), strict=True)
            (folder / "vllm.log").write_text(log_with_last_hit_rate(server))
    (folder / "requests.jsonl").write_text("\n".join(map(json.dumps, log)))
    lengths, hits = map(list, zip(*counts, strict=True))
    return SimpleNamespace(
        model=request.param, folder=folder, lengths=lengths, hits=hits
    )


def predicted(found):
    return {row["name"]: row["cached_tokens"] for row in found["results"]}


def lacks_replies(notes, tree):
    """Older releases log no reply to an Anthropic request, and the notes say so."""
    handler = (tree / "vllm/entrypoints/anthropic/serving.py").read_text()
    lacks = "enable_log_outputs" not in handler
    assert lacks == any("never reused: 5," in note for note in notes)
    return lacks


def test_the_predicted_hits_of_each_api_are_the_servers(served, tree):
    flags = ["--tokenizer", served.folder]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    log = served.folder / "requests.jsonl"
    flags += [f"--prefix-match-unit={UNIT}"]
    found = advise(tree, served.model, "--trace", log, "--fresh-pool", flags=flags)
    assert predicted(found)[OURS] == served.hits
    assert sum(predicted(found)["stock"]) < sum(served.hits)
    assert found["server"]["predicted"][OURS] == found["server"]["hit_rate"]
    traffic = found["traffic"]
    assert (traffic["prompt_tokens"], traffic["conversations"]) == (
        sum(served.lengths),
        4,
    )
    assert not [
        n for n in found["notes"] if n.startswith(("Fields", "Prompts", "Requests"))
    ]

    log = served.folder / "vllm.log"
    assert f"KV cache size: {found['pool']['tokens']:,} tokens" in log.read_text()
    own = trace.load(log, Options())
    assert [call.length for call in own.workload.calls] == served.lengths
    lost = own.workload.least_prefill - traffic["least_prefill_tokens"]
    assert lost == 3 * (REPLY_TOKENS - 1) * lacks_replies(own.notes, tree)
    assert own.conversations == 4


@pytest.mark.slow
def test_the_servers_own_log_predicts_its_hits(served, tree):
    log = served.folder / "vllm.log"
    if re.search(r"KV cache layout: \w+ block=", log.read_text()):
        found = run_advise(tree, "--trace", log, "--fresh-pool")
    else:
        flags = [f"--prefix-match-unit={UNIT}"]
        found = advise(tree, served.model, "--trace", log, "--fresh-pool", flags=flags)
    assert f"KV cache size: {found['pool']['tokens']:,} tokens" in log.read_text()
    rate = sum(served.hits) / sum(served.lengths)
    assert found["server"]["hit_rate"] == pytest.approx(rate, abs=0.001)
    hits, right = predicted(found)[OURS], list(served.hits)
    if lacks_replies(found["notes"], tree):
        del hits[2::4], right[2::4]
    assert hits == right


@pytest.mark.slow
def test_the_predicted_groups_and_pool_are_the_engines(start, tree, tmp_path):
    model = "nemotronh_swa"
    # `vllm serve` has this budget on a CPU, and the size of a window's share needs it.
    with start(model, max_num_batched_tokens=2048) as engine:
        sizes, output = engine.pages(), engine.log()
    path = tmp_path / "ids.json"
    path.write_text("[1, 2, 3]")
    found = advise(tree, model, "--trace", path)
    groups = description.load(found["layout"]).layout.groups
    assert sorted(group.page for group in groups) == sorted(sizes)
    assert f"KV cache size: {found['pool']['tokens']:,} tokens" in output
