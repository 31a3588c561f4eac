"""Every pool that starts finishes its longest prompt."""

import random
from dataclasses import replace

from scenarios import random_layout

from kvpatch.sim import Group, Layout, Simulator, Stalled, min_blocks


def smallest(layout):
    return Simulator(replace(layout, num_blocks=min_blocks(layout)))


def test_a_long_prompt_beside_three_mamba_groups():
    """vLLM issue 52520."""
    groups = Group("full", 1600), *[Group("mamba", 1600)] * 3
    layout = Layout(groups, 16, async_scheduling=True, max_model_len=262_144)
    simulator = smallest(layout)
    request = simulator.add(range(261_794), max_tokens=4)
    simulator.drain()
    assert request.num_output_tokens == 4


def stuck_prompt(seed):
    """Says which request did not finish alone: cold, resent, or decoding to the end."""
    rng = random.Random(seed)
    layout = random_layout(rng)
    longest = rng.randint(40, 200)
    unit = rng.choice([layout.unit, layout.unit, None])
    simulator = smallest(replace(layout, unit=unit, max_model_len=longest + 1))
    for length in (longest, longest, longest - rng.randint(1, 30)):
        first = rng.choice([0, 1000])
        request = simulator.add(range(first, first + length), longest + 1 - length)
        try:
            simulator.drain()
        except Stalled:
            return f"seed {seed}: {length} tokens on {simulator.layout}"
        assert request.num_tokens == longest + 1
    return None


def test_the_longest_prompt_finishes_in_the_smallest_pool():
    stuck = [found for seed in range(300) if (found := stuck_prompt(seed))]
    assert not stuck, f"{len(stuck)} are stuck:\n" + "\n".join(stuck[:10])
