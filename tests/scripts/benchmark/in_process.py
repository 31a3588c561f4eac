"""Both sides in the test's own process, on the tree under test."""

from concurrent.futures import Future

import pytest

from benchmark.sides import Sides
from kvpatch.advise import description
from rig import overlay

LAYOUT = description.load("full page=64; swa page=64 window=128; unit=16").layout


class InProcess:
    def call(self, function, *args):
        return function(*args)

    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future


SIDES = Sides(InProcess(), InProcess())


@pytest.fixture(autouse=True)
def chosen_tree(monkeypatch, tree):
    monkeypatch.setenv(overlay.TREE_VARIABLE, str(tree))
