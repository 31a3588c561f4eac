"""Layout lines, pool sizes and the choice of flags, none of which needs vLLM."""

import itertools
import json
import os
import pickle
import sys
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import pytest

from kvpatch import cli
from kvpatch.advise import choice, commands, description, launch, pool, study, trials
from kvpatch.advise.choice import Row, Variant
from kvpatch.advise.deployment import Shape
from kvpatch.advise.job import Job, Model
from kvpatch.errors import KvpatchError
from kvpatch.pins import get_pin
from kvpatch.sim import Group, Layout

LINE = (
    "KV cache layout: full block=832 count=1; mamba block=832 count=3; "
    "swa page=256 window=1024 count=2 draft=true; blocks=12345 block_bytes=1703936 "
    "unit=16 retention=dense max_batched_tokens=4096 spec_tokens=3 lookahead=1 dcp=1 "
    "async_scheduling=true mamba_checkpoints=false"
)
GROUPS = (
    Group("full", 832),
    *[Group("mamba", 832)] * 3,
    *[Group("swa", 256, 1024, draft=True)] * 2,
)
LOG = [
    "INFO 01-01 10:00:00 [core.py:1] KV cache layout: full block=16; blocks=1",
    "INFO 01-01 10:05:00 [utils.py:1] KV cache layout: LBNHC",
    (
        "INFO 01-01 10:05:01 GPU KV cache size: 9 tokens, Maximum concurrency for "
        "32,768 tokens per request: 2.00x"
    ),
    f"\x1b[36m(EngineCore pid=1)\x1b[0m INFO 01-01 10:05:02 [core.py:1] {LINE}\x1b[0m",
]


def test_the_logged_line_is_a_layout_as_it_is():
    found = description.load(LINE)
    assert found.layout == Layout(
        GROUPS,
        unit=16,
        retention=None,
        max_batched_tokens=4096,
        spec_tokens=3,
        lookahead=1,
        async_scheduling=True,
    )
    assert (found.given["blocks"], found.given["block_bytes"]) == (12345, 1703936)
    assert description.load(description.groups_text(GROUPS)).layout.groups == GROUPS


@pytest.mark.parametrize("save", [str, lambda line: json.dumps({"log": f"{line}\n"})])
def test_a_log_gives_the_layout_of_its_last_start(tmp_path, save):
    path = tmp_path / "vllm.log"
    path.write_text("\n".join(map(save, LOG)))
    layout = description.load(str(path)).layout
    assert (layout.groups, layout.max_model_len) == (GROUPS, 32768)


def test_a_stock_servers_log_is_told_apart(tmp_path):
    path = tmp_path / "vllm.log"
    path.write_text("\n".join(LOG[1:3]))
    with pytest.raises(KvpatchError, match="only a patched engine writes"):
        description.load(str(path))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("full block=16; RSWAManager block=16", "a RSWAManager group can't be rebuilt"),
        ("full block=16 count=99999999999", "the limit for count is 256"),
        ("full block=16 count=200; mla block=16 count=200", "the limit is 256 groups"),
        (f"full block={'9' * 5000}", "the limit for page is 16,777,216"),
    ],
    ids=range(4),
)
def test_what_cannot_be_simulated_is_refused(text, problem):
    with pytest.raises(KvpatchError, match=problem):
        description.load(text)


def test_a_long_layout_is_not_taken_for_a_file_name():
    assert len(description.load("full block=16; " * 40).layout.groups) == 40


@pytest.mark.parametrize(
    ("flag", "text", "blocks"),
    [
        ("--kv-cache-memory", "40GiB", 40 << 10),
        ("--kv-cache-memory", "1.5 GiB", 1536),
        ("--kv-cache-memory", "40G", 40 << 10),
        ("--kv-cache-memory", "40GB", 38146),
        ("--kv-cache-tokens", "1,234,562", 98765),
    ],
)
def test_a_pool_is_given_as_vllm_prints_it(flag, text, blocks):
    args = cli.parse(["advise", "model", flag, text, "--", "-tp", "2"])
    assert args.serve_flags == ["-tp", "2"]
    job = Job(
        "", Model("", []), memory=args.kv_cache_memory, tokens=args.kv_cache_tokens
    )
    shape = Shape(Layout(GROUPS), 1 << 20, 12.5, 100, None, False, [])
    assert pool.blocks(job, shape) == blocks


def test_a_pool_that_would_not_start_is_refused_with_the_size_that_would():
    shape = Shape(Layout(GROUPS), 1 << 20, 12.5, 2048, None, False, [])
    with pytest.raises(KvpatchError, match="needs a pool of 2,048 blocks .2.00 GiB"):
        pool.blocks(Job("", Model("", []), memory=1 << 30), shape)


@pytest.mark.parametrize(
    ("blocks", "units"),
    [
        ((832, 832), [16, 32, 64, 208, 416]),
        ((3584, 64), [16, 32, 64]),
        ((64, 64), [16, 32]),
        ((16, 16), []),
        ((24, 24), []),
    ],
)
def test_the_units_tried_divide_every_block(blocks, units):
    layout = Layout((Group("full", blocks[0]), Group("mamba", blocks[1])))
    assert choice.units(layout) == units


def rows(**by_unit):
    """Total prefill and the median's excess. Stock and no unit have 1,000 and 400."""
    plain = [Row(Variant(patched), 1000, 400, 1) for patched in (False, True)]
    return plain + [Row(Variant(True, int(u[1:])), *x, 1) for u, x in by_unit.items()]


@pytest.mark.parametrize(
    ("found", "unit"),
    [
        (rows(u16=(900, 8), u64=(903, 30), u256=(950, 130)), 64),
        (rows(u16=(900, 8), u64=(920, 30)), 16),
        (rows(u16=(1002, 8)), 16),
        (rows(u16=(1030, 8)), None),
        (rows(u16=(995, 380)), None),
    ],
    ids=["coarsest-of-equals", "least-prefill", "median", "costs-prefill", "no-gain"],
)
def test_a_unit_is_advised_only_where_it_pays(found, unit):
    assert choice.best(found).variant.unit == unit


def test_the_reason_for_no_unit_gives_the_figures_or_vllms_refusal():
    layout = Layout(GROUPS)
    assert "3.0% higher" in choice.reason(rows(u16=(1030, 8)), {}, layout)
    assert choice.reason(rows(), {Variant(True, 16): "No."}, layout).endswith(": No.")


def test_a_flag_that_gains_less_than_the_rule_asks_is_not_advised():
    """The finest unit passes the rule, and the coarsest of its equals does not."""
    assert choice.best(rows(u16=(988, 380), u32=(991, 390))).variant.unit == 16
    dense = [
        Row(Variant(True, unit, dense=True), prefill, 400, 1)
        for unit, prefill in ((None, 807), (16, 800))
    ]
    assert choice.best(rows(u16=(900, 400)) + dense).variant == Variant(
        True, dense=True
    )


def test_a_setting_that_wins_on_stock_is_tried_on_the_series():
    found = [*rows(u16=(990, 8)), Row(Variant(False, dense=True), 800, 400, 1)]
    assert set(choice.follow_ups(found, has_resume_policy=True)) == {
        Variant(False, 16),
        Variant(False, 16, dense=True),
        Variant(True, dense=True),
        Variant(True, 16, dense=True),
    }


class Hits:
    """A side on which a trial gets every hit if `succeeds` says so, and else none."""

    def __init__(self, succeeds):
        self.succeeds, self.trials = succeeds, []

    def submit(self, function, *args):
        if function is trials._run_all:
            workload, own, _ = args
            for trial, file in own:
                hits = [limit * bool(self.succeeds(trial)) for limit in workload.limits]
                file.write_bytes(pickle.dumps(trials.Outcome(hits)))
                self.trials.append(trial)
        future = Future()
        future.set_result(100)
        return future


def studied(stock, patched, **fields):
    shape = replace(
        Shape(Layout(GROUPS), 1 << 20, 12.5, 100, 1024, False, []), **fields
    )
    sides, shapes = {False: stock, True: patched}, {False: shape, True: shape}
    return study._Study(Job("", Model("", [])), sides, shapes, study._built_in()).run()


def dense(trial):
    return trial.layout.retention is None


@pytest.mark.parametrize(
    ("has_flag", "advice", "verdict"),
    [
        (
            True,
            "Use: --prefix-cache-retention-interval None",
            "Stock with --prefix-cache-retention-interval None is enough.",
        ),
        (
            False,
            "Unset: VLLM_PREFIX_CACHE_RETENTION_INTERVAL",
            "Stock with VLLM_PREFIX_CACHE_RETENTION_INTERVAL unset is enough.",
        ),
    ],
)
def test_dense_retention_is_advised_as_the_release_takes_it(has_flag, advice, verdict):
    found = studied(Hits(dense), Hits(dense), has_retention_flag=has_flag)
    lines = commands.lines(found, None)
    assert lines[-1] == advice and verdict in lines
    assert ("--prefix-cache-retention-interval" in json.dumps(found)) == has_flag


@pytest.mark.parametrize(
    ("stock", "patched", "enough"),
    [
        (lambda _: True, lambda _: True, "stock"),
        (dense, lambda _: True, "stock, dense retention"),
        (lambda t: t.layout.unit, lambda t: t.layout.unit, "stock, unit 64"),
        (lambda _: False, lambda _: True, None),
    ],
)
def test_stock_is_enough_unless_the_series_clearly_gains(stock, patched, enough):
    found = studied(Hits(stock), Hits(patched))["stock_is_enough"]
    assert (found and found["name"]) == enough


def test_other_pools_and_a_tier_of_four_pools_on_all_devices_are_tried():
    side = Hits(lambda trial: trial.layout.num_blocks + trial.tier_blocks > 2048)
    found = studied(Hits(lambda _: False), side, workers=2, min_blocks=600)
    rooms = [(t.layout.num_blocks, t.tier_blocks) for t in side.trials[-3:]]
    assert rooms == [(2048, 0), (4096, 0), (1024, 4096)]
    half, twice, *more = (row for row in found["room"] if row["patched"])
    assert "would not start" in half["reason"]
    least = found["traffic"]["least_prefill_tokens"]
    assert twice["prefill_tokens"] > least
    assert [(row["prefill_tokens"], row["kv_offloading_size"]) for row in more] == [
        (least, None),
        (least, 8),
    ]


def test_a_tier_that_the_server_has_is_in_every_row():
    side = Hits(lambda _: True)
    studied(side, side, tier_bytes=3 << 30)
    assert {trial.tier_blocks for trial in side.trials} == {3072, 6144}


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([], "give a MODEL"),
        (["./nowhere"], "no such folder or config"),
        (["model", "--trace", "nowhere"], "no such file"),
        (["model", "--trace", os.devnull], "is read twice"),
    ],
)
def test_a_missing_input_is_refused_before_vllm_is_loaded(arguments, problem, capsys):
    assert cli.main(["advise", *arguments]) == 2
    assert problem in capsys.readouterr().err


@pytest.mark.parametrize("command", ["advise", "check"])
def test_a_serve_flag_before_the_dashes_is_pointed_past_them(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([command, "model", "--tokenizer", "other"])
    assert "go after --" in capsys.readouterr().err


def test_a_side_that_dies_is_one_line(tmp_path, capfd):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("import os; os.kill(os.getpid(), 9)")
    job = Job(str(tmp_path), Model("model", [], "cpu"))
    with pytest.raises(KvpatchError, match="out of memory"):
        launch.call(sys.executable, "check.survey.survey", job)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("saves", [1, 9])
def test_an_interrupted_run_prints_the_rows_that_it_has(
    monkeypatch, capsys, tree, saves
):
    def interrupt(_, pid, __):
        """The study gets so far in the folder of the call, and then comes Ctrl-C."""
        (folder,) = commands_run
        job, count = pickle.loads(Path(folder, "job").read_bytes()), itertools.count(1)

        def save_and_count(_, fields):
            save(job, fields)
            if next(count) == saves:
                raise KeyboardInterrupt

        monkeypatch.setattr(launch, "_save", save_and_count)
        studied(Hits(dense), Hits(lambda _: True))

    def command(*arguments):
        commands_run.append(arguments[-1])
        return ["true"]

    save, commands_run = launch._save, []
    monkeypatch.setattr(launch.interpreter, "command", command)
    monkeypatch.setattr(launch.os, "waitid", interrupt)
    monkeypatch.setattr(
        commands.overlays, "stock_and_patched", lambda *_: (get_pin(), {}, {})
    )
    arguments = ["advise", "--layout", "full block=16", "--vllm", str(tree)]
    assert cli.main(arguments) == 130
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("stock  ") for line in lines)
    assert "Interrupted: some rows are missing." in lines
    assert ("--prefix-match-unit: leave it unset." in lines) == (saves == 9)
