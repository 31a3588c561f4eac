"""Runs seeded scenarios on any release's tree, and prints the failing seeds by kind.

The exit status is 1 if any failed.
"""

import argparse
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
    logging.disable(logging.WARNING)  # vLLM reports each missing optional module.
    import outcomes
    from families import family_of, random_scenario

    seeds = range(args.first_seed, args.first_seed + args.count)
    try:
        family_of(seeds[0]), family_of(seeds[-1])
    except ValueError as error:
        parser.error(str(error))
    scenarios = [random_scenario(seed) for seed in seeds]
    ours = [outcomes.run(scenario) for scenario in scenarios]
    faults = [dict(outcome.faults) for outcome in ours]
    if args.stock:
        with outcomes.process_on(args.stock.resolve()) as stock:
            for i, theirs in enumerate(stock.map(outcomes.run, scenarios)):
                faults[i] |= outcomes.beside_stock(scenarios[i], ours[i], theirs)

    failed = defaultdict(list)
    for seed, found in zip(seeds, faults, strict=True):
        for kind, message in found.items():
            failed[kind].append(seed)
            if args.verbose or args.count == 1:
                print(f"seed {seed}: {kind}: {message}")
    for kind, found in sorted(failed.items()):
        print(f"{kind}: {len(found)}:", *found)
    if loads := sum(outcome.num_loads for outcome in ours):
        print(f"{loads} loads came from the CPU tier")
    print(f"{sum(map(bool, faults))} of {args.count} scenarios failed")
    if args.count == 1:
        print(scenarios[0], flush=True)
        outcomes.play(outcomes.engine_for(scenarios[0]), scenarios[0])
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
