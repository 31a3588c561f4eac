"""Layout lines, pool sizes and the choice of flags, none of which needs vLLM."""

import json
import os
import sys
from concurrent.futures import Future

import pytest

from kvpatch import cli
from kvpatch.advise import choice, commands, description, launch, pool, study, trials
from kvpatch.advise.choice import Row, Variant
from kvpatch.advise.deployment import Shape
from kvpatch.advise.job import Job, Model
from kvpatch.errors import KvpatchError
from kvpatch.sim import Group, Layout
from kvpatch.traffic import synthetic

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
    args = cli._parse(["advise", "model", flag, text, "--", "-tp", "2"])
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


def test_a_setting_that_wins_on_stock_is_tried_on_the_series():
    found = [*rows(u16=(990, 8)), Row(Variant(False, dense=True), 800, 400, 1)]
    assert choice.follow_ups(found, has_resume_policy=True) == [
        Variant(False, 16),
        Variant(True, 16, dense=True),
    ]


class OnlyDenseHits:
    """A side on which only dense retention gives hits."""

    def submit(self, function, *args):
        answer = 100
        if function is trials.run:
            workload, layouts, _ = args
            hits = {None: list(workload.limits), 0: [0] * len(workload.calls)}
            answer = [trials.Outcome(hits[layout.retention]) for layout in layouts]
        future = Future()
        future.set_result(answer)
        return future


@pytest.mark.parametrize(
    ("has_flag", "advice"),
    [
        (True, "Use: --prefix-cache-retention-interval None"),
        (False, "Unset: VLLM_PREFIX_CACHE_RETENTION_INTERVAL"),
    ],
)
def test_dense_retention_is_advised_as_the_release_takes_it(has_flag, advice):
    shape = Shape(Layout(GROUPS), 1 << 20, 12.5, 100, 1000, False, [], has_flag)
    sides, shapes = ({False: x, True: x} for x in (OnlyDenseHits(), shape))
    job = Job("", Model("", []))
    found = study._Study(job, sides, shapes, synthetic.mixed(), 1).run()
    assert commands.lines(found, None)[-1] == advice
    assert ("--prefix-cache-retention-interval" in json.dumps(found)) == has_flag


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
        launch.call(sys.executable, "survey.survey", job)
    assert capfd.readouterr().err == ""
