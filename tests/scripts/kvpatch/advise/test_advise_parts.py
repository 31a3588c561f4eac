"""Layout lines, pool sizes and the choice of flags, none of which needs vLLM."""

import json
import os
import sys
from dataclasses import replace

import pytest

from kvpatch import cli
from kvpatch.advise import choice, commands, description, pool, study, wording
from kvpatch.advise.choice import Row, Variant
from kvpatch.advise.deployment import Shape
from kvpatch.advise.job import Job, Model
from kvpatch.advise.trials import Outcome
from kvpatch.errors import KvpatchError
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


def job_for(tmp_path, lines, name=None, layout=None):
    path = tmp_path / "vllm.log"
    path.write_text("\n".join(lines))
    return commands._with_layout(Job("", Model(name, []), trace=str(path)), layout)


@pytest.mark.parametrize("name", [None, "model"])
def test_a_trace_that_has_a_layout_gives_it(tmp_path, name):
    job = job_for(tmp_path, LOG, name)
    assert job.model.description.layout.groups == GROUPS
    assert job.model.description.given["blocks"] == 12345
    assert job.logged_by_patched and "line 4 of the log" in job.notes[0]


@pytest.mark.parametrize(
    ("lines", "layout"),
    [
        (LOG[1:3], None),
        (LOG, "model"),
        ([LOG[3], "INFO [core.py:1] Initializing a V1 LLM engine", LOG[2]], None),
        ([LOG[2], LOG[3].replace("mamba b", "RSWAManager b")], None),
        ([LOG[2], f"DEBUG [a.py:1] Request a details: prompt: '{LINE}'"], None),
    ],
    ids=["stock", "asked", "restarted-as-stock", "unknown-group", "a-users-text"],
)
def test_a_log_with_no_layout_to_use_still_gives_the_pool(tmp_path, lines, layout):
    job = job_for(tmp_path, lines, "model", layout)
    assert job.model.description is None
    assert (job.logged_tokens, job.model.flags) == (9, ["--max-model-len", "32768"])


def test_the_options_outrank_the_log(tmp_path):
    job = job_for(tmp_path, LOG, layout="full block=32")
    assert job.model.description.layout.groups == (Group("full", 32),)
    shape = Shape(Layout(GROUPS), None, 1, 1, None, False, [])
    assert pool.given_blocks(job, shape) == 9
    assert pool.given_blocks(job, replace(shape, blocks=50)) == 50
    assert pool.given_blocks(replace(job, tokens=70), replace(shape, blocks=50)) == 70


@pytest.mark.parametrize(
    ("reason", "kept"), [("--mamba-block-size is set", 832), ("dense retention", None)]
)
def test_a_log_says_whether_mamba_keeps_its_page_in_every_row(tmp_path, reason, kept):
    line = f"INFO [a.py:1] Mamba keeps its block of 832 tokens, so a reply: {reason}."
    job = job_for(tmp_path, [line, *LOG])
    assert job.model.description.layout.mamba_block_size == kept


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
    assert pool.given_blocks(job, shape) == blocks


def test_a_pool_that_would_not_start_is_refused_with_the_size_that_would():
    shape = Shape(Layout(GROUPS), 1 << 20, 12.5, 2048, None, False, [])
    with pytest.raises(KvpatchError, match="needs a pool of 2,048 blocks .2.00 GiB"):
        pool.given_blocks(Job("", Model("", []), memory=1 << 30), shape)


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
    assert choice.best_patched(found).variant.unit == unit


def test_the_reason_for_no_unit_gives_the_figures_or_vllms_refusal():
    layout = Layout(GROUPS)
    assert "3.0% higher" in choice.reason(rows(u16=(1030, 8)), {}, layout)
    assert choice.reason(rows(), {Variant(True, 16): "No."}, layout).endswith(": No.")


def test_a_flag_that_gains_less_than_the_rule_asks_is_not_advised():
    """The finest unit passes the rule, and the coarsest of its equals does not."""
    assert choice.best_patched(rows(u16=(988, 380), u32=(991, 390))).variant.unit == 16
    dense = [
        Row(Variant(True, unit, dense=True), prefill, 400, 1)
        for unit, prefill in ((None, 807), (16, 800))
    ]
    assert choice.best_patched(rows(u16=(900, 400)) + dense).variant == Variant(
        True, dense=True
    )


@pytest.mark.parametrize("median", [8, 399], ids=["unit-pays", "unit-does-not"])
def test_a_setting_that_wins_on_stock_is_tried_on_the_series(median):
    found = [*rows(u16=(995, median)), Row(Variant(False, dense=True), 800, 400, 1)]
    assert set(choice.second_round(found, has_resume_policy=True)) == {
        Variant(False, 16),
        Variant(False, 16, dense=True),
        Variant(True, dense=True),
        Variant(True, 16, dense=True),
    }


class Sides:
    """On these, a trial gets every hit if its side's function says so, else none."""

    stocks_refusal = None

    def __init__(self, stock, patched, cached=None, **fields):
        shape = Shape(Layout(GROUPS), 1 << 20, 12.5, 100, 1024, False, [])
        self.shapes = dict.fromkeys((False, True), replace(shape, **fields))
        self.succeeds, self.cached, self.trials = (stock, patched), cached, []

    def read(self, path):
        return replace(TRAFFIC, cached=self.cached or {})

    def smallest_pool(self, patched, layout):
        return 100

    def replay(self, workload, wanted):
        for trial in wanted:
            self.trials.append(trial)
            share = self.succeeds[trial.patched](trial) or 0
            hits = [int(limit * min(share, 1)) for limit in workload.limits]
            limits = frozenset(["a tier limits it"] if trial.tier_blocks else [])
            yield trial, Outcome(hits, limits=limits)

    def findings(self):
        return study.Study(Job("", Model("", []), trace="any"), self).run()

    def studied(self):
        return list(self.findings())[-1]


TRAFFIC = study._built_in()


def always(trial):
    return True


def never(trial):
    return False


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
    found = Sides(dense, dense, has_retention_flag=has_flag).studied()
    lines = wording.lines(found, None)
    assert advice in lines and verdict in lines
    assert ("--prefix-cache-retention-interval" in json.dumps(found)) == has_flag


@pytest.mark.parametrize(
    ("stock", "patched", "enough"),
    [
        (always, always, "stock"),
        (dense, always, "stock, dense retention"),
        (lambda t: t.layout.unit, lambda t: t.layout.unit, "stock, unit 64"),
        (never, always, None),
    ],
)
def test_stock_is_best_unless_the_series_clearly_gains(stock, patched, enough):
    found = Sides(stock, patched).studied()
    assert (found["stock_is_enough"] or {}).get("name") == enough
    assert found["best"]["name"] == (enough or "patched")


def test_stock_gets_a_unit_even_where_the_series_gains_nothing_by_one():
    found = Sides(lambda trial: trial.layout.unit, lambda _: 0.5).studied()
    last = wording.lines(found, None)[-1]
    assert last.startswith("Best: stock with --prefix-match-unit 16, at 0.")
    assert "none of the series' fixes" in last and "cache_salt" in last


def test_the_best_row_names_each_row_that_beats_it_at_something():
    best = Row(Variant(True), 1008, 400, 3, 900)
    others = [
        Row(Variant(False), 1000, 400, 1, 100),
        Row(Variant(True, 16), 1030, 8, 4),
    ]
    assert choice.trades(best, [*others, replace(best, p95_excess=0)]) == [
        "0.8% more prefill than `stock`",
        "400 tokens recomputed at the median, where `patched, unit 16` has 8",
        "900 tokens recomputed at the 95th percentile, where `patched, unit 16` has 0",
        "3.0 ms of scheduling a request, where `stock` has 1.0",
    ]
    assert choice.trades(best, [best]) == []


@pytest.mark.parametrize(("share", "is_far"), [(1, False), (0.5, True)])
def test_the_prediction_stands_beside_the_servers_hits(share, is_far):
    workload = TRAFFIC.workload
    cached = {index: limit * share for index, limit in enumerate(workload.limits)}
    found = Sides(never, always, cached).studied()
    most = round(sum(workload.limits) / workload.prompt_tokens, 4)
    assert found["server"]["predicted"] == {"stock": 0, "patched": most}
    assert found["server"]["hit_rate"] == pytest.approx(most * share, abs=1e-4)
    assert ("trust the rows less" in " ".join(wording.lines(found, None))) == is_far


def test_other_pools_and_a_tier_of_four_pools_on_all_devices_are_tried():
    def has_room(trial):
        return trial.layout.num_blocks + trial.tier_blocks > 2048

    sides = Sides(never, has_room, workers=2, min_blocks=600)
    found = sides.studied()
    rooms = [(t.layout.num_blocks, t.tier_blocks) for t in sides.trials if t.patched]
    assert rooms[-3:] == [(2048, 0), (4096, 0), (1024, 4096)]
    half, twice, *more = (row for row in found["room"] if row["patched"])
    assert "would not start" in half["reason"]
    least = found["traffic"]["least_prefill_tokens"]
    assert twice["prefill_tokens"] > least
    assert [(row["prefill_tokens"], row["kv_offloading_size"]) for row in more] == [
        (least, None),
        (least, 8),
    ]


def test_a_tier_that_the_server_has_is_in_every_row_but_the_one_without():
    sides = Sides(always, always, tier_bytes=3 << 30)
    sides.studied()
    assert {trial.tier_blocks for trial in sides.trials[:-2]} == {3072, 6144}
    assert {trial.tier_blocks for trial in sides.trials[-2:]} == {0}


@pytest.mark.parametrize("tier_bytes", [0, 3 << 30])
def test_a_tier_that_costs_more_than_none_comes_with_the_reason(tier_bytes):
    sides = Sides(always, lambda t: 0.9 if t.tier_blocks else 1, tier_bytes=tier_bytes)
    text = " ".join(" ".join(wording.lines(sides.studied(), None)).split())
    assert "A CPU tier costs `patched` more than none." in text
    assert "With it, 267 requests lose " in text
    assert "in all: beside a KV connector, a tier limits it." in text
    assert "costs `stock`" not in text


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
        list(commands.answers(sys.executable, "kvpatch.check.reach:survey", job))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("replays", [1, 9])
def test_an_interrupted_run_prints_the_rows_that_it_has(replays):
    def until_ctrl_c(sides):
        for found in sides.findings():
            yield found
            if len(sides.trials) == replays:
                raise KeyboardInterrupt

    found = commands._last(until_ctrl_c(Sides(dense, always)))
    lines = wording.lines(found, None)
    assert found["exit_code"] == 130
    assert any(line.startswith("stock  ") for line in lines)
    assert "Interrupted: some rows are missing." in lines
    assert lines[-1].startswith("Best: ") == (replays == 9)
