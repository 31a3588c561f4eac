"""What scripts/demo does with flags that are vLLM's."""

import sys

import pytest

from rig import demo


@pytest.fixture
def run(monkeypatch):
    """Return a function that gives the model and flags that a command line serves."""
    monkeypatch.setattr(demo.bootstrap, "enter", lambda: None)
    monkeypatch.setattr(demo, "_serve", lambda pin, port, *served: served)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["demo", *line.split()])
        return demo.main()

    return run


@pytest.mark.parametrize(
    "line, model, flags",
    [
        ("--serve", "gemma", ""),
        ("--prefix-match-unit 64 --serve", "gemma", "--prefix-match-unit 64"),
        ("--serve -tp 1 --model mamba --seed=3", "mamba", "-tp 1 --seed=3"),
        ("--serve --port 1 -- --block-size 64", "gemma", "--block-size 64"),
    ],
)
def test_other_flags_go_to_the_server(run, line, model, flags):
    assert run(line) == (model, flags.split())


@pytest.mark.parametrize(
    "line, message",
    [
        ("--block-size 64", "only --serve takes --block-size 64"),
        ("--model mamba", "only --serve takes --model"),
        ("--serve --model llama", "invalid choice"),
        ("--serve --host=localhost", "loopback"),
        ("--serve -- --port 1", "loopback"),
    ],
)
def test_refusals(run, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        run(line)
    assert message in capsys.readouterr().err
