"""`verify` against a stand-in server. tests/engine/test_verify.py has real ones."""

import json
import math
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tiny_vllm import ROOT
from verify_model import BLOCK, UNIT, Model

from kvpatch.errors import Exit
from kvpatch.verify import commands, meter
from kvpatch.verify.client import Client

SMALL = ["--length", "1"]
COMPLETIONS = "/v1/completions"
RANK = "X-data-parallel-rank"


class Vllm(ThreadingHTTPServer):
    """Tests change the attributes. `answers` replace those for some paths."""

    details = metrics = logprobs = True
    max_model_len, max_logprobs, block, key, others = 4096, 20, BLOCK, None, 0
    hit_counter = "prefix_cache_hits"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model, self.answers, self.keys = Model(), {}, []
        self.counters = dict.fromkeys(["prefix_cache_queries", self.hit_counter], 0)
        self.lock = threading.Lock()

    def complete(self, body, engine):
        prompts, count = body["prompt"], body["max_tokens"]
        replies = self.model.complete(prompts, count, body["cache_salt"], engine)
        self.counters["prefix_cache_queries"] += sum(map(len, prompts)) + self.others
        hits = sum(reply.hit for reply in replies)
        self.counters[self.hit_counter] = self.counters.get(self.hit_counter, 0) + hits
        for index, reply in enumerate(replies):
            logprobs = {"top_logprobs": reply.logprobs} if self.logprobs else None
            choice = {"index": index, "token_ids": reply.tokens, "logprobs": logprobs}
            yield {"choices": [choice]}
        details = {"cached_tokens": replies[0].hit} if self.details else None
        yield {"choices": [], "usage": {"prompt_tokens_details": details}}

    def metric_lines(self):
        for engine in range(self.model.engines):
            yield (
                f'vllm:cache_config_info{{block_size="{self.block}",engine="{engine}",'
                f'prefix_match_unit="{UNIT}",sliding_window="None",'
                f'mamba_block_size="{self.max_model_len}"}} 1.0\n'
            )
        for name, value in self.counters.items():
            yield f'vllm:{name}_total{{engine="0"}} {value:e}\n'

    def answer(self, path, body, headers):
        """Return the status, and the pieces of the text."""
        self.keys.append(headers["Authorization"])
        if self.key and headers["Authorization"] != f"Bearer {self.key}":
            return 401, ['{"error": "Unauthorized"}']
        if path in self.answers:
            return self.answers[path]
        if path == "/v1/models":
            model = {"id": "tiny", "max_model_len": self.max_model_len}
            return 200, [json.dumps({"data": [model]})]
        if path == "/metrics" and self.metrics:
            return 200, list(self.metric_lines())
        if path != COMPLETIONS:
            return 404, ["Not Found"]
        if body["logprobs"] > self.max_logprobs:
            message = "Requested sample logprobs of 10,\nwhich is greater than 0"
            return 400, [json.dumps({"error": {"message": message}})]
        chunks = [*map(json.dumps, self.complete(body, int(headers[RANK]))), "[DONE]"]
        return 200, [f"data: {chunk}\n\n".replace("NaN", "null") for chunk in chunks]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        with self.server.lock:
            answer = self.server.answer(
                self.path, json.loads(body or "0"), self.headers
            )
        status, pieces = answer
        if status:
            self.send_response(status)
            self.end_headers()
        with suppress(OSError):
            for piece in pieces:
                self.wfile.write(piece.encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with Vllm() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def vllm(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with serving() as server:
        yield server


def only_error(run):
    progress = ("kvpatch: sending", "kvpatch: sent")
    (line,) = [line for line in run.err.splitlines() if not line.startswith(progress)]
    return line


def event(**chunk):
    return 200, [f"data: {json.dumps({'choices': [], **chunk})}\n\n"]


def cached(tokens):
    return event(usage={"prompt_tokens_details": {"cached_tokens": tokens}})


def choice(**fields):
    return event(choices=[{"index": 0, **fields}])


@pytest.mark.parametrize(
    "server, model, code, words",
    [
        ({}, {"engines": 2}, Exit.OK, "each of 2 engines; 6 of 6 resends hit"),
        ({"details": False}, {}, Exit.OK, "5 of 5 resends hit"),
        ({}, {"error_after": lambda _: math.nan}, Exit.DIFFERS, "Wrong"),
        ({"details": False, "others": 1}, {}, Exit.UNKNOWN, "prompt-tokens-details"),
        (
            {"details": False, "hit_counter": "external_prefix_cache_hits"},
            {"salted": False},
            Exit.UNKNOWN,
            "a KV connector ignores it",
        ),
    ],
)
def test_verdicts(kvpatch, vllm, server, model, code, words):
    vars(vllm).update(server)
    vars(vllm.model).update(model)
    run = kvpatch("verify", vllm.url, *SMALL)
    assert run.code == code and words in run.out.splitlines()[1]


def test_it_sends_what_it_says_and_a_second_run_is_cold_again(
    kvpatch, vllm, monkeypatch
):
    def sent():
        calls, vllm.model.calls = vllm.model.calls, []
        return sorted(prompt for call in calls for prompt in call)

    vllm.max_model_len = 500
    plan = kvpatch("verify", f"{vllm.url}/v1/", "--dry-run", "--json").json
    assert (plan["block_size"], plan["unit"], sent()) == (BLOCK, UNIT, [])
    monkeypatch.setattr(meter, "PROGRESS_SECONDS", 0)
    progress = kvpatch("verify", vllm.url).err
    assert (
        f"{plan['prompt_tokens']:,}" in progress
        and progress.count("with no replay") > 50
    )
    first = sent()
    assert sum(map(len, first)) == plan["prompt_tokens"]
    report = kvpatch("verify", vllm.url, "--json").json
    assert report["verdict"] == "right" and sent() == first
    assert report["covered"]["longest_prompt"] == max(map(len, first)) < 500
    kinds = {request["kind"] for request in report["requests"]}
    assert kinds == {"resend", "extension", "next turn", "branch", "burst"}


def test_a_bursts_cold_twins_arrive_together_too(vllm):
    together = threading.Barrier(5, timeout=60)

    def when_all_have_come():
        together.wait()
        yield from choice(token_ids=[1], logprobs={"top_logprobs": [{"a": -1}]})[1]

    class Held:
        __iter__ = staticmethod(when_all_have_come)

    vllm.answers[COMPLETIONS] = 200, Held()
    assert [r.tokens for r in Client(vllm.url).cold([[7]] * 5, 1)] == [[1]] * 5


@pytest.mark.parametrize(
    "settings, code, words",
    [
        ({"max_logprobs": 0}, Exit.ENVIRONMENT, "--max-logprobs"),
        ({"logprobs": False}, Exit.ENVIRONMENT, "with their logprobs"),
        ({"key": "k"}, Exit.ENVIRONMENT, "VLLM_API_KEY"),
        ({"answers": {"/v1/models": (302, [])}}, Exit.ENVIRONMENT, "give the URL"),
        ({"max_model_len": 300}, Exit.USAGE, "--max-model-len"),
        ({"max_model_len": "long"}, Exit.ENVIRONMENT, "as vLLM does"),
        ({"metrics": False}, Exit.USAGE, "--block-size"),
        ({"block": 1 << 30, "max_model_len": None}, Exit.USAGE, "--block-size"),
    ],
)
def test_a_server_that_wont_do_gets_one_line(kvpatch, vllm, settings, code, words):
    vars(vllm).update(settings)
    run = kvpatch("verify", vllm.url)
    assert run.code == code and words in only_error(run)


@pytest.mark.parametrize(
    "path, answer",
    [
        ("/v1/models", (200, ["<html>"])),
        ("/v1/models", (200, ['{"data": []}'])),
        ("/v1/models", (200, ["[" * 100_000])),
        ("/tokenize", (200, ['{"tokens": [1e999]}'])),
        ("/metrics", (200, iter(lambda: "#" * (1 << 20), None))),
        (COMPLETIONS, cached("16")),
        (COMPLETIONS, cached(-1)),
        (COMPLETIONS, cached(1 << 40)),
        (COMPLETIONS, choice(index=99)),
        (COMPLETIONS, choice(token_ids=[[1]])),
        (COMPLETIONS, choice(logprobs={"top_logprobs": [{"a": "low"}]})),
    ],
)
def test_an_answer_unlike_vllms_gets_one_line(kvpatch, vllm, path, answer):
    vllm.answers[path] = answer
    run = kvpatch("verify", vllm.url)
    assert run.code == Exit.ENVIRONMENT
    assert f"doesn't answer {path} as vLLM does" in only_error(run)


@pytest.mark.parametrize(
    "path, status, option",
    [
        ("/metrics", 200, "--timeout"),
        (COMPLETIONS, 200, "--timeout"),
        (COMPLETIONS, 500, "--timeout"),
        ("/v1/models", None, "--timeout"),  # Its status line drips.
        (COMPLETIONS, 200, "--time-limit"),
    ],
)
def test_an_answer_that_drips_for_ever_is_given_up(kvpatch, vllm, path, status, option):
    ended = threading.Event()

    def drip():
        while not ended.wait(0.01):
            yield " "

    vllm.answers[path] = status, drip()
    run = kvpatch("verify", vllm.url, option, "0.3")
    ended.set()
    assert run.code == Exit.ENVIRONMENT and f"raise {option}" in only_error(run)


def test_a_failure_of_its_own_is_not_wrong(kvpatch, vllm, monkeypatch):
    monkeypatch.setattr(commands, "judge", lambda *_: 1 / 0)
    run = kvpatch("verify", vllm.url)
    assert run.code == Exit.UNKNOWN and "ZeroDivisionError" in only_error(run)


def test_a_gateway_with_a_key_and_no_metrics(kvpatch, vllm, monkeypatch):
    vllm.key, vllm.metrics = "s3cret", False
    monkeypatch.setenv("VLLM_API_KEY", "s3cret\n")
    run = kvpatch("verify", vllm.url, "--block-size", "64", "--unit", "16", *SMALL)
    assert run.code == Exit.OK and "s3cret" not in run.out + run.err
    assert "the first engine, of an unknown number" in run.out
    kvpatch("verify", vllm.url, "--model", "big").refused(Exit.USAGE, "--model tiny")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_the_key_for_a_local_server_goes_to_no_proxy(vllm, monkeypatch, host, variable):
    for name in ("no_proxy", "http_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    with serving() as proxy:
        monkeypatch.setenv(variable, proxy.url)
        Client(f"http://{host}:{vllm.server_port}")
    assert (vllm.keys, proxy.keys) == (["Bearer s3cret"], [])


def test_a_server_that_is_down_or_silent(kvpatch):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port.getsockname()[1]}"
        kvpatch("verify", address).refused(Exit.USAGE, "http://")
        run = kvpatch("verify", f"http://me:s3cret@{address}")
        run.refused(Exit.ENVIRONMENT, f"http://{address} can't be reached")
        assert "s3cret" not in run.err
        port.listen()
        run = kvpatch("verify", f"http://{address}", "--timeout", "0.1")
        run.refused(Exit.ENVIRONMENT, "--timeout")


def test_it_needs_neither_vllm_nor_torch(vllm):
    code = (
        "import sys; sys.modules.update(vllm=None, torch=None, numpy=None);"
        "from kvpatch.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "verify", vllm.url, *SMALL]
    subprocess.run(command, cwd=ROOT / "scripts", check=True)
