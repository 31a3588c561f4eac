"""The part `load` at small sizes, with the tree under test on both sides."""

from test_bench_parts import LAYOUT, SIDES, chosen_tree  # noqa: F401

from benchmark import load


def test_each_case_has_a_row(monkeypatch):
    monkeypatch.setattr(load, "_RUNNING", (4,))
    monkeypatch.setattr(load, "_ABORTED", 30_000)
    rows = list(load._measure(SIDES, {"mine": LAYOUT}, repeats=1))
    table = load._table(rows, {"mine": -3}, 1000)
    assert [row[:2] for row in table.rows] == [("mine", "4 running"), ("mine", "abort")]
    assert "-3 on mine" in table.caption


def test_a_leak_shows_as_growth(monkeypatch):
    leaked, add = [], load.Simulator.add
    clean = load._growth(SIDES, {"mine": LAYOUT}, 320)["mine"]
    monkeypatch.setattr(
        load.Simulator,
        "add",
        lambda *args: leaked.append([object() for _ in range(100)]) or add(*args),
    )
    assert load._growth(SIDES, {"mine": LAYOUT}, 320)["mine"] > clean + 10_000
