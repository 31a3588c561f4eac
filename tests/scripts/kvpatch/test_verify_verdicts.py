"""`verify` against a stand-in server. tests/v1/e2e/test_verify.py has real ones."""

import json
import math
import os
import random
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tiny_vllm import ROOT

from kvpatch.errors import Exit

SMALL = ["--length", "1"]


class Vllm(ThreadingHTTPServer):
    """Its logprobs follow from the context. Tests change the attributes."""

    caches = salted = details = metrics = logprobs = True
    max_model_len, max_logprobs, key, noise, others = 4096, 20, None, 0.0, 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache = defaultdict(list)
        self.prompts = []
        self.queries = self.hits = 0
        self.random = random.Random(0)

    def error_after_hit(self, prompt):
        return 0

    def complete(self, body):
        known, hits = self.cache[self.salted and body["cache_salt"]], []
        for index, prompt in enumerate(body["prompt"]):
            shared = (os.path.commonprefix([prompt[:-1], old]) for old in known)
            hits.append(max(map(len, shared), default=0) // 16 * 16 * self.caches)
            error = self.error_after_hit(prompt) if hits[-1] else 0
            context, steps = list(prompt), []
            for _ in range(body["max_tokens"]):
                model = random.Random(sum(context))
                context.append(model.randrange(500))
                values = (-5 * model.random() - error for _ in range(10))
                noisy = (self.random.gauss(value, self.noise) for value in values)
                steps.append({i: v if v == v else None for i, v in enumerate(noisy)})
            known.append(context)
            self.prompts.append(prompt)
            self.queries += len(prompt) + self.others
            self.hits += hits[-1]
            choice = {"index": index, "token_ids": context[len(prompt) :]}
            logprobs = {"top_logprobs": steps} if self.logprobs else None
            yield {"choices": [choice | {"logprobs": logprobs}]}
        details = {"cached_tokens": hits[0]} if self.details else None
        yield {"choices": [], "usage": {"prompt_tokens_details": details}}

    def answer(self, path, body):
        if path == "/v1/models":
            model = {"id": "tiny", "max_model_len": self.max_model_len}
            return 200, json.dumps({"data": [model]})
        if path == "/metrics" and self.metrics:
            return 200, (
                'vllm:cache_config_info{block_size="64",prefix_match_unit="16",'
                f'mamba_block_size="{self.max_model_len}"}} 1.0\n'
                f'vllm:prefix_cache_queries_total{{engine="0"}} {self.queries:e}\n'
                f'vllm:prefix_cache_hits_total{{engine="0"}} {self.hits:e}\n'
            )
        if path != "/v1/completions":
            return 404, "Not Found"
        if body["logprobs"] > self.max_logprobs:
            message = "Requested sample logprobs of 10,\nwhich is greater than 0"
            return 400, json.dumps({"error": {"message": message}})
        chunks = [*map(json.dumps, self.complete(body)), "[DONE]"]
        return 200, "".join(f"data: {chunk}\n\n" for chunk in chunks)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(
            self.rfile.read(int(self.headers["Content-Length"] or 0)) or "0"
        )
        status, text = 401, '{"error": "Unauthorized"}'
        if (
            not self.server.key
            or self.headers["Authorization"] == f"Bearer {self.server.key}"
        ):
            status, text = self.server.answer(self.path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def vllm():
    with Vllm() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "settings, code, words",
    [
        ({"noise": 0.05}, Exit.OK, "Right"),
        ({"details": False}, Exit.OK, "25 are known to have hit"),
        ({"error_after_hit": lambda _: 0.01}, Exit.DIFFERS, "Wrong"),
        ({"error_after_hit": lambda _: math.nan}, Exit.DIFFERS, "Wrong"),
        ({"error_after_hit": lambda _: 1, "noise": 0.05}, Exit.DIFFERS, "Wrong"),
        ({"noise": 2}, Exit.UNKNOWN, "would hide"),
        ({"caches": False}, Exit.UNKNOWN, "no request hit"),
        ({"salted": False}, Exit.UNKNOWN, "cache_salt"),
        ({"details": False, "others": 1}, Exit.UNKNOWN, "prompt-tokens-details"),
    ],
)
def test_verdicts(kvpatch, vllm, settings, code, words):
    vars(vllm).update(settings)
    run = kvpatch("verify", vllm.url, *SMALL)
    assert run.code == code and words in run.out.splitlines()[1]


def test_one_odd_reply_is_no_proof_and_the_bound_holds(kvpatch, vllm):
    errors = [1]
    vllm.error_after_hit = lambda _: errors.pop() if errors else 0
    report = kvpatch("verify", vllm.url, "--json", *SMALL).json
    assert report["verdict"] == "can't tell" and "--seed" in report["reason"]
    sent = sum(map(len, vllm.prompts))
    assert report["prompt_tokens"] < sent <= report["max_prompt_tokens"]


def test_it_sends_what_it_says_and_a_second_run_is_cold_again(kvpatch, vllm):
    vllm.max_model_len = 500
    plan = kvpatch("verify", f"{vllm.url}/v1/", "--dry-run", "--json").json
    assert (plan["block_size"], plan["unit"], vllm.prompts) == (64, 16, [])
    assert f"{plan['prompt_tokens']:,}" in kvpatch("verify", vllm.url).err
    first, vllm.prompts = vllm.prompts, []
    assert sum(map(len, first)) == plan["prompt_tokens"]
    assert max(map(len, first)) < 500
    report = kvpatch("verify", vllm.url, "--json").json
    assert report["verdict"] == "right" and vllm.prompts == first
    kinds = {request["kind"] for request in report["requests"]}
    assert kinds == {"resend", "extension", "next turn", "branch", "burst"}


@pytest.mark.parametrize(
    "settings, code, words",
    [
        ({"max_logprobs": 0}, Exit.ENVIRONMENT, "--max-logprobs"),
        ({"logprobs": False}, Exit.ENVIRONMENT, "with their logprobs"),
        ({"key": "k"}, Exit.ENVIRONMENT, "VLLM_API_KEY"),
        ({"answer": lambda *_: (200, "<html>")}, Exit.ENVIRONMENT, "as vLLM does"),
        ({"answer": lambda *_: (302, "")}, Exit.ENVIRONMENT, "give the URL"),
        ({"max_model_len": 300}, Exit.USAGE, "--max-model-len"),
        ({"metrics": False}, Exit.USAGE, "--block-size"),
    ],
)
def test_a_server_that_wont_do_gets_one_line(kvpatch, vllm, settings, code, words):
    vars(vllm).update(settings)
    run = kvpatch("verify", vllm.url)
    (line,) = [line for line in run.err.splitlines() if "sending" not in line]
    assert run.code == code and words in line


def test_a_gateway_with_a_key_and_no_metrics(kvpatch, vllm, monkeypatch):
    vllm.key, vllm.metrics = "s3cret", False
    monkeypatch.setenv("VLLM_API_KEY", "s3cret\n")
    run = kvpatch("verify", vllm.url, "--block-size", "64", "--unit", "16", *SMALL)
    assert run.code == Exit.OK and "s3cret" not in run.out + run.err
    kvpatch("verify", vllm.url, "--model", "big").refused(Exit.USAGE, "--model tiny")


def test_a_server_that_is_down_or_slow(kvpatch):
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
