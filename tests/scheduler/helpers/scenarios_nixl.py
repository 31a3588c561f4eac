"""Disaggregated prefill over NIXL, with and without the host buffer."""

from dataclasses import replace

from families import Family
from scenarios import (
    MAX_PROMPT,
    MAX_REPLY,
    SHAPES,
    Scenario,
    random_layout,
    random_prompt,
    startable,
    with_one_page_size,
)
from shadow_engine import reply, text
from shadow_nixl import Disaggregated, NixlConnector

from kvpatch.sim import Group, as_built, min_blocks


def random_next_turn(rng):
    return {
        "more": text(rng.choice([0, 1, 20]), seed=rng.randint(0, 1 << 20)),
        "length": rng.choice([MAX_PROMPT, MAX_PROMPT, rng.randint(1, MAX_PROMPT)]),
        "max_tokens": rng.randint(1, MAX_REPLY),
        "stops_early": rng.choice([False, True]),
    }


def random_script(rng):
    """Most requests go through the prefiller. Either side's cache may be ahead."""
    script, earlier = [], []
    for _ in range(rng.randint(6, 16)):
        request = {
            "prompt": (prompt := random_prompt(rng, earlier)),
            "max_tokens": rng.randint(1, MAX_REPLY),
            "stops_early": rng.choice([False, True]),
        }
        earlier += [prompt, prompt + reply(prompt, request["max_tokens"])]
        method = rng.choice(["send"] * 5 + ["add"])
        script += [(method, request)] * rng.choice([1, 1, 1, 2])
        script.append(("run", {"num_steps": rng.choice([0, 1, 3, 6, 30])}))
        script.append(("next_turn", random_next_turn(rng)))
        mishap = rng.randint(0, 7)
        if mishap == 0:
            script.append(("disconnect", {"place": rng.randint(0, 9)}))
        elif mishap < 4:
            side, every = rng.choice(["prefiller", "decoder"]), rng.choice([1, 1, 3])
            script.append(("forget", {"side": side, "every": every}))
    return script


def random_nixl_layout(rng):
    layout = random_layout(rng, [*SHAPES, ("full",), ("swa",)])
    if not rng.randint(0, 9):
        page = rng.choice([4, 8])
        groups = Group("full", page), Group("chunked", page, page * rng.randint(1, 4))
        layout = replace(layout, groups=groups, lookahead=0)
    elif rng.randint(0, 1):
        layout = with_one_page_size(layout, layout.unit * rng.choice([2, 4]))
    layout = replace(
        layout,
        unit=rng.choice([None, layout.unit]),
        retention=rng.choice([0, 0, None]),
        dcp=1,
        eagle_drop=True,  # Beside a connector, a release that has it uses it.
    )
    return startable(startable(as_built(layout)), connector=NixlConnector)


def random_nixl_scenario(rng, seed):
    layout = random_nixl_layout(rng)
    if rng.randint(0, 1):
        spare = rng.choice([0, 2, 10, 40])
        layout = replace(layout, num_blocks=min_blocks(layout) + spare)
    settings = {
        "host_buffer": rng.choice([False, True]),
        "failure_rate": rng.choice([0, 0, 0.2]),
    }
    # The decoder sends a chat's KV back, unless start-up would refuse that.
    is_refused = settings["host_buffer"] or (layout.has_mamba and layout.spec_tokens)
    if rng.randint(0, 1) and not is_refused:
        settings |= {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 4}
    return Scenario(
        layout,
        NixlConnector,
        seed=seed,
        script=random_script(rng),
        connector_settings=settings,
        engine=Disaggregated,
    )


FAMILIES = (Family("nixl", 11_000_000, random_nixl_scenario, 60),)
