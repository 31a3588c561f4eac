"""Runs a scenario, here or on stock, and says what is wrong with the outcome."""

import functools
import os
import traceback
from dataclasses import dataclass, replace
from itertools import zip_longest
from unittest import mock

from shadow_checks import FalseCommonPrefix, FalseEvent, Leak
from shadow_offload import MAX_DELAY
from shadow_worker import WrongKV

from kvpatch.side import Side
from kvpatch.sim import Stalled
from rig import environment

FAULTS = {
    WrongKV: "wrong-kv",
    Stalled: "stall",
    Leak: "leak",
    FalseCommonPrefix: "false-common-prefix",
    FalseEvent: "false-event",
}
KINDS = (*FAULTS.values(), "crash")
KINDS_BESIDE_STOCK = "unfinished", "slower", "split"


@dataclass(frozen=True)
class Outcome:
    unit: int | None
    faults: dict
    """Kind -> message. A fault ends the run unless it is a false claim."""
    num_steps: int
    hits: dict
    split: set
    """The requests whose first step did not finish their prompt."""
    trace: list
    """What each step told the worker."""
    num_loads: int = 0
    """The jobs that came back from the CPU tier."""

    @property
    def is_sound(self):
        """Whether every request ran to its end on the right KV."""
        return not self.faults.keys() & {"wrong-kv", "stall", "crash", "leak"}


def play(engine, scenario):
    if scenario.starts_full:
        engine.fill_pool()
    for method, arguments in scenario.script:
        getattr(engine, method)(**arguments)
    engine.drain()


def engine_for(scenario):
    """Stock may refuse the unit that the scenario has, and then runs without."""
    start = functools.partial(
        scenario.engine,
        connector=scenario.connector,
        connector_settings=scenario.connector_settings,
        seed=scenario.seed,
    )
    try:
        return start(scenario.layout)
    except ValueError:
        return start(replace(scenario.layout, unit=None))


def run(scenario):
    engine, faults = engine_for(scenario), {}

    def note_fault(function, *arguments):
        try:
            function(*arguments)
        except Exception as error:
            kind, message = FAULTS.get(type(error), "crash"), repr(error)[:200]
            if kind == "crash":
                message += f" in {traceback.extract_tb(error.__traceback__)[-1].name}"
            faults.setdefault(kind, message)

    engine.verify = note_fault
    note_fault(play, engine, scenario)
    steps = sum(step.is_busy for step in engine.trace)
    loads = getattr(engine.worker.transfers, "num_loads", 0)
    unit = engine.layout.unit
    return Outcome(unit, faults, steps, engine.hits, engine.split, engine.trace, loads)


def beside_stock(scenario, ours, stock):
    """Kind -> message. A run of stock's that is not sound sets no bar."""
    if not stock.is_sound:
        return {}
    if unfinished := ours.faults.get("stall") or ours.faults.get("crash"):
        return {"unfinished": unfinished}
    if not ours.is_sound:
        return {}
    faults = {}
    # A load that stock misses takes steps to arrive, and one more to be admitted.
    waits = (MAX_DELAY + 1) * max(ours.num_loads - stock.num_loads, 0)
    # Beside Mamba, blocks of several sizes make a unit of their common divisor.
    layout = scenario.layout
    has_default_unit = layout.has_mamba and len({g.page for g in layout.groups}) > 1
    has_unit = ours.unit or has_default_unit
    if ours.num_steps - waits > (2 if has_unit else 1.1) * stock.num_steps:
        faults["slower"] = f"{ours.num_steps} steps against {stock.num_steps}"
    # Stock itself splits for Mamba, where the hit and the unit say.
    alike = ours.unit == stock.unit or not scenario.layout.has_mamba
    split = sorted(
        name
        for name in ours.split - stock.split
        if ours.hits[name] == stock.hits.get(name) or not scenario.layout.has_mamba
    )
    if split and alike and not scenario.layout.chunked_prefill:
        faults["split"] = f"requests {split} are split"
    return faults


def first_difference(ours, stock):
    """Compares up to the step, if any, in which a waiting request is passed over.

    That is a fix: stock ends admission at a request that must wait for its hit.
    """
    for index, (a, b) in enumerate(zip_longest(ours.trace, stock.trace)):
        if a == b:
            continue
        if a and b and a.admitted[: len(b.admitted)] == b.admitted:
            more = [name for name, *_ in a.admitted[len(b.admitted) :]]
            later = [n for step in stock.trace[index + 1 :] for n, *_ in step.admitted]
            if more != later[: len(more)]:
                return None
        return f"step {index + 1}: {a} against {b}"[:400]
    return None


def with_layout(scenario, **settings):
    return replace(scenario, layout=replace(scenario.layout, **settings))


def process_on(tree):
    """An executor whose one process imports vLLM from `tree`."""
    with mock.patch.dict(os.environ, environment.for_child(tree)):
        side = Side()
    side.submit(environment.activate, tree)
    return side
