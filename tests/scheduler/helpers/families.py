"""Which scenario a seed gives. Each `scenarios*.py` lists its `FAMILIES`."""

import functools
import importlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

SEEDS_PER_FAMILY = 1_000_000


@dataclass(frozen=True)
class Family:
    name: str
    first_seed: int
    """A multiple of SEEDS_PER_FAMILY."""
    draw: Callable
    """(random.Random, seed) -> Scenario."""
    num_quick: int
    """How many of its seeds the default tests run."""
    is_runnable: bool = True
    """Whether the imported release has what it needs."""

    @property
    def quick_seeds(self):
        return range(self.first_seed, self.first_seed + self.num_quick)


@functools.cache
def all_families():
    """First seed -> family."""
    families = {}
    for path in sorted(Path(__file__).parent.glob("scenarios*.py")):
        for family in importlib.import_module(path.stem).FAMILIES:
            assert family.first_seed not in families, f"{family.name} shares its seeds"
            families[family.first_seed] = family
    return dict(sorted(families.items()))


def runnable_families():
    return [family for family in all_families().values() if family.is_runnable]


def family_of(seed):
    family = all_families().get(seed - seed % SEEDS_PER_FAMILY)
    if family is None or not family.is_runnable:
        known = ", ".join(f"{f.first_seed} ({f.name})" for f in runnable_families())
        raise ValueError(f"This release runs no seed {seed}. Families start at {known}")
    return family


def random_scenario(seed):
    return family_of(seed).draw(random.Random(seed), seed)
