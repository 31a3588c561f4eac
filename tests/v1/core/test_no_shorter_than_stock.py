"""With nothing evicted, no request hits less than on stock with no unit."""

import contextlib
import json
import random
import subprocess
import sys
from dataclasses import replace

SEEDS = range(250)


def hits(seed, with_unit):
    """The hits of ten requests, each run to its end before the next."""
    from scenarios import random_layout, random_prompt
    from shadow_engine import ShadowEngine

    rng = random.Random(seed)
    layout = random_layout(rng)
    layout = replace(
        layout,
        unit=layout.unit if with_unit else None,
        # Stock stalls on a longer lookahead.
        lookahead=min(layout.lookahead, 1),
        # A denser setting keeps Mamba states wherever chunks happen to end.
        retention=0 if layout.has_mamba else layout.retention,
    )
    engine, earlier, result = ShadowEngine(layout), [], []
    for _ in range(10):
        prompt = random_prompt(rng, earlier)
        hit, chat = engine.chat(prompt, rng.randint(1, 24))
        earlier += [prompt, chat]
        result.append(hit)
    return result


def test_no_request_hits_less_than_on_stock(tree, tmp_path):
    from rig import environment, trees

    stock = environment.for_child(trees.stock(trees.pin_of(tree)))
    output = tmp_path / "stock.json"
    subprocess.run([sys.executable, __file__, output], env=stock, check=True)
    floors = json.loads(output.read_text())
    assert len(floors) >= 0.9 * len(SEEDS)
    assert any(any(floor) for _, floor in floors)
    for seed, floor in floors:
        for with_unit in (True, False):
            ours = hits(seed, with_unit)
            assert all(a >= b for a, b in zip(ours, floor, strict=True)), (seed, ours)


def stock_hits():
    """A run in which stock reads wrong KV, or crashes, sets no floor."""
    for seed in SEEDS:
        with contextlib.suppress(AssertionError):
            yield seed, hits(seed, with_unit=False)


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        json.dump(list(stock_hits()), file)
