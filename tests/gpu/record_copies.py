"""Records the page copies that a tree's scheduler orders, for `replay_copies.py`.

usage: record_copies.py TREE OUTPUT.json
"""

import json
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS.parent / "scripts"), str(TESTS / "scheduler" / "helpers")]


def main(tree, output):
    from rig import environment

    environment.activate(tree)
    from families import random_scenario
    from outcomes import run
    from shadow_worker import ShadowWorker

    from kvpatch.sim import traits

    steps = []
    copy = ShadowWorker.copy

    def record(worker, copies):
        if copies:
            steps.append([list(pair) for pair in copies])
        copy(worker, copies)

    ShadowWorker.copy = record
    for seed in range(100):
        run(random_scenario(seed))
    worker_source = (tree / "vllm/v1/worker/utils.py").read_text()
    recording = {
        "worker_source": worker_source,
        "steps": steps,
        "kv_outermost": traits.kv_outermost,
    }
    output.write_text(json.dumps(recording))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
