"""The chunks that upstream's GPU test of Mamba caching pins, on the default policy."""

import ast
from dataclasses import dataclass

import pytest

from kvpatch.sim import Group, Layout, Simulator

pytestmark = pytest.mark.patch("resume-points")

HYBRID = Group("full", 576), Group("mamba", 576)
TABLES = {
    False: "get_mamba_prefix_cache_step_configs",
    True: "get_internal_checkpoint_step_configs",
}


def read_tables(tree, exports, async_scheduling):
    """The module needs a GPU and a model, but its tables need neither."""
    path = tree / "tests/v1/e2e/general/test_mamba_prefix_cache.py"
    module = ast.parse(path.read_text())
    names = "StepAction", "TestConfig", *TABLES.values()
    module.body = [n for n in module.body if getattr(n, "name", None) in names]
    scope = {"dataclass": dataclass, "BLOCK_SIZE": 576, "__name__": __name__}
    exec(compile(module, path, "exec"), scope)
    return scope[TABLES[exports]](async_scheduling)


def prefill(simulator, length):
    """Each chunk's start and length."""
    request, chunks = simulator.add(range(length)), []
    while request.num_computed_tokens < length:
        count = simulator.step().total_num_scheduled_tokens
        chunks.append((request.num_computed_tokens - count, count))
    simulator.drain()
    return chunks


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("exports", [False, True])
def test_each_prompt_prefills_in_the_chunks_of_its_table(
    tree, exports, async_scheduling
):
    layout = Layout(
        HYBRID,
        max_batched_tokens=3072,
        async_scheduling=async_scheduling,
        spec_tokens=3,
        lookahead=1,
        mamba_checkpoints=exports,
    )
    simulator = Simulator(layout)
    tables = read_tables(tree, exports, async_scheduling)
    assert tables
    for name, table in tables.items():
        expected = [
            (step.num_computed_tokens_start, step.num_scheduled_tokens)
            for step in table.step_actions
            if step.num_computed_tokens_start < table.num_prompt_tokens
        ]
        assert prefill(simulator, table.num_prompt_tokens) == expected, name
        assert simulator.scheduler.reset_prefix_cache()


def test_a_resume_inside_a_block_prefills_in_one_step():
    simulator = Simulator(Layout(HYBRID, 64, mamba_checkpoints=True))
    prefill(simulator, 776)
    assert prefill(simulator, 1252) == [(768, 484)]
    assert prefill(simulator, 1316)[0][0] == 1216
