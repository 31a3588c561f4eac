"""Runs seeded scenarios on any release's tree, and prints the failing seeds by kind.

The exit status is 1 if any failed.
"""

import argparse
import contextlib
import logging
import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "scripts"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="the folder that holds vllm/")
    parser.add_argument("first_seed", type=int, help="each family has a million")
    parser.add_argument(
        "count", type=int, help="with 1, also print the scenario and a traceback"
    )
    parser.add_argument("--stock", type=Path, help="a tree to compare with")
    parser.add_argument("-v", "--verbose", action="store_true", help="say each fault")
    args = parser.parse_args()

    from rig import environment

    environment.activate(args.tree.resolve())
    logging.disable(logging.ERROR)  # vLLM reports each load that fails.
    import outcomes
    from families import family_of, random_scenario

    seeds = range(args.first_seed, args.first_seed + args.count)
    try:
        family_of(seeds[0]), family_of(seeds[-1])
    except ValueError as error:
        parser.error(str(error))
    failed, num_failed, num_loads = defaultdict(list), 0, 0
    with contextlib.ExitStack() as stack:
        if args.stock:
            stock = stack.enter_context(outcomes.process_on(args.stock.resolve()))
        for seed in seeds:
            scenario = random_scenario(seed)
            ours = outcomes.run(scenario)
            faults = dict(ours.faults)
            if args.stock:
                theirs = stock.submit(outcomes.run, scenario).result()
                faults |= outcomes.beside_stock(scenario, ours, theirs)
            num_failed += bool(faults)
            num_loads += ours.num_loads
            for kind, message in faults.items():
                failed[kind].append(seed)
                if args.verbose or args.count == 1:
                    print(f"seed {seed}: {kind}: {message}", flush=True)

    for kind, found in sorted(failed.items()):
        print(f"{kind}: {len(found)}:", *found)
    if num_loads:
        print(f"{num_loads} loads came from the CPU tier")
    print(f"{num_failed} of {args.count} scenarios failed")
    if args.count == 1:
        print(scenario, flush=True)
        outcomes.play(outcomes.engine_for(scenario), scenario)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
