"""A request that must wait a step for a block holds up nobody behind it."""

from scenarios import startable
from shadow_engine import text

from kvpatch.sim import Group, Layout, Simulator, hybrid


def steps_to_first_tokens(layout, warm_up, prompts):
    """The step, counted from their arrival, in which each prompt gets its token."""
    simulator = Simulator(startable(layout))
    for prompt in warm_up:
        simulator.serve(prompt)
    requests, start = [simulator.add(prompt) for prompt in prompts], simulator.num_steps
    steps = {}

    def all_have_one():
        for index, request in enumerate(requests):
            if request.num_output_tokens:
                steps.setdefault(index, simulator.num_steps - start)
        return len(steps) == len(requests)

    simulator.drain(until=all_have_one)
    assert all_have_one()
    return [steps[index] for index in range(len(requests))]


def test_pairs_on_a_warm_system_prompt_take_at_most_twice_stocks_steps(stock):
    layout = Layout(hybrid(816), 16, max_num_seqs=512)
    warm_up = [text(1800) + text(200, seed=-i) for i in range(200, 203)]
    pairs = [text(1800) + text(200, seed=1 + i // 2) for i in range(256)]
    arguments = layout, warm_up, [*pairs, text(100, seed=999)]
    theirs = stock.submit(steps_to_first_tokens, *arguments).result()
    ours = steps_to_first_tokens(*arguments)
    assert max(ours) <= 2 * max(theirs)


def test_pairs_beside_mamba_take_a_step_each_without_a_unit():
    layout = Layout((Group("full", 64), Group("mamba", 64)), max_num_seqs=512)
    pairs = [text(200, seed=i // 2) for i in range(128)]
    assert max(steps_to_first_tokens(layout, [], pairs)) <= 70
