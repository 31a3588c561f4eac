"""scripts/bench as a user runs it, and the page that it updates."""

import json
import subprocess
import sys

import pytest

from benchmark.report import Table, with_tables
from rig.paths import SCRIPTS

LAYOUT = "full page=128; swa page=128 window=256; unit=16"


def bench(*arguments):
    command = [sys.executable, SCRIPTS / "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_run_puts_stock_and_patched_beside_the_limit(tmp_path, tree):
    layout, trace = tmp_path / "mine.txt", tmp_path / "trace.jsonl"
    layout.write_text(LAYOUT)
    resend = {"input_length": 1000, "output_length": 4, "hash_ids": [0, 1]}
    trace.write_text(f"{json.dumps(resend)}\n" * 2)
    done = bench(
        *("--tree", tree, "--layout", layout, "--trace", trace),
        *("--pool-size", "20k", "--in-flight", 1),
        *("--check", "--no-cache", "--out", tmp_path),
    )
    assert done.returncode == 0, done.stderr

    results = json.loads((tmp_path / "results.json").read_text())
    (row,) = results["prefill"]
    assert (row["workload"], row["layout"]) == ("chats", "mine")
    assert (row["requests"], row["least_tokens"]) == (2, 1001)
    excess = {name: score["median_excess"] for name, score in row["scores"].items()}
    assert excess == {"plain": 0, "stock": 103, "patched-no-unit": 103, "patched": 7}
    assert (tmp_path / "results.md").read_text().strip() in done.stdout


@pytest.mark.needs_vllm
def test_a_bad_trace_ends_the_run_with_one_line(tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_text('{"requests": []}\nnonsense\n')
    done = bench("--trace", trace, "--out", tmp_path)
    assert done.returncode == 2
    assert done.stderr.startswith(f"scripts/bench: {trace}:2: ")
    assert len(done.stderr.splitlines()) == 1


TABLE = Table("hits", "Hits:", ("a", "layout", "n"), [("b", "c", "1,000")])


def test_a_table_replaces_only_its_own_release_in_the_docs():
    other = "<!-- 0.28.0 hits -->\nold\n<!-- end -->\n"
    page = f"{other}<!-- 0.35.0 hits -->\nold\n<!-- end -->\nrest\n"
    assert with_tables(page, "0.35.0", [TABLE]) == (
        f"{other}<!-- 0.35.0 hits -->\nHits:\n\n"
        "| a   | layout |     n |\n| --- | ------ | ----: |\n| b   | c      | 1,000 |\n"
        "<!-- end -->\nrest\n"
    )


def test_a_table_with_no_end_mark_is_not_written():
    with pytest.raises(ValueError, match="has no <!-- end -->"):
        with_tables("<!-- 0.35.0 hits -->\nprose\n", "0.35.0", [TABLE])
