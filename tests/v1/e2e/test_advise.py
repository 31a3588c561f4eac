"""`kvpatch advise` predicts what the real engine builds and what the server hits."""

import json
import random
import string
import subprocess
import sys

from cold_and_warm import UNIT

from kvpatch.advise import description
from rig import environment, kernels, models, trees
from rig.engine import OPTIONS
from rig.server import Server

MEMORY = OPTIONS["kv_cache_memory_bytes"]


def advise(tree, model, *arguments):
    command = [sys.executable, "-m", "kvpatch", "advise", models.build(model), "--json"]
    command += ["--vllm", tree, "--device", "cpu", "--units", UNIT, *arguments]
    command += ["--", "--dtype=float32", f"--kv-cache-memory-bytes={MEMORY}"]
    command += ["--enable-prefix-caching"]
    done = subprocess.run(
        list(map(str, command)),
        env=environment.for_child(tree, kernels.build(trees.pin_of(tree))),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def conversations(server):
    """Yield each request and response of two chats that share a system prompt."""
    letters = random.Random(0)

    def says(role, length):
        text = "".join(letters.choices(string.ascii_letters, k=length))
        return {"role": role, "content": text}

    system = says("system", 300)
    chats = [[system], [system]]
    for turn in range(4):
        for messages in chats:
            if turn == 2:  # Another question takes the last one's place.
                del messages[-2:]
            messages.append(says("user", letters.randint(30, 200)))
            request = {"messages": list(messages), "max_tokens": 45, "temperature": 0}
            # A special token in a reply would be missing from its text.
            request["logit_bias"] = dict.fromkeys(range(models.SPECIAL_IDS), -100)
            response = server.chat(request)
            messages.append(says("assistant", 0))
            messages[-1]["content"] = response["choices"][0]["message"]["content"]
            yield {"request": request, "response": response}


def test_the_predicted_hits_of_a_chat_are_the_servers(start, tree, tmp_path):
    options = {"prefix_match_unit": UNIT, "skip_tokenizer_init": False}
    with start("gemma3", kind=Server, **options) as server:
        log, output = list(conversations(server)), server.log()
    path = tmp_path / "requests.jsonl"
    path.write_text("".join(f"{json.dumps(line)}\n" for line in log))
    usage = [line["response"]["usage"] for line in log]
    served = [(u["prompt_tokens_details"] or {}).get("cached_tokens", 0) for u in usage]

    found = advise(tree, "gemma3", "--trace", path, "--fresh-pool")
    predicted = {row["name"]: row["cached_tokens"] for row in found["results"]}
    assert predicted[f"patched, unit {UNIT}"] == served
    assert sum(predicted["stock"]) < sum(served)
    assert found["traffic"]["prompt_tokens"] == sum(u["prompt_tokens"] for u in usage)
    assert f"KV cache size: {found['pool']['tokens']:,} tokens" in output


def test_the_predicted_groups_and_pool_are_the_engines(start, tree, tmp_path):
    model = "nemotronh_swa"
    # `vllm serve` has this budget on a CPU, and the size of a window's share needs it.
    with start(model, max_num_batched_tokens=2048) as engine:
        sizes, output = engine.pages, engine.log()
    path = tmp_path / "ids.json"
    path.write_text("[1, 2, 3]")
    found = advise(tree, model, "--trace", path)
    groups = description.load(found["layout"]).layout.groups
    assert sorted(group.page for group in groups) == sorted(sizes)
    assert f"KV cache size: {found['pool']['tokens']:,} tokens" in output
