"""The part `load` at small sizes, with the tree under test on both sides."""

from dataclasses import replace

from in_process import LAYOUT, SIDES, chosen_tree  # noqa: F401

from benchmark import load


def test_each_case_has_a_row(monkeypatch):
    for name, size in {
        "RUNNING": 8,
        "LONG_PROMPT": 4000,
        "_CHATS": 1,
        "_ROUNDS": 1,
    }.items():
        monkeypatch.setattr(load, name, size)
    layouts = {"mine": replace(LAYOUT, unit=None)}
    (table,) = load.tables(list(load.measure(SIDES, layouts, aged=4, repeats=1)))
    cases = ["idle", "idle, after 4", "8 running", "4,000 tokens"]
    assert [row[1] for row in table.rows] == cases


def test_a_leak_shows_in_the_aged_server(monkeypatch):
    monkeypatch.setattr(load, "_CHATS", 1)
    leaked, add = [], load.Simulator.add
    monkeypatch.setattr(
        load.Simulator, "add", lambda *args: leaked.append(bytes(100_000)) or add(*args)
    )
    young, aged = (load.peak_bytes(load.idle, LAYOUT, count) for count in (0, 20))
    assert aged > young + 1_500_000
