"""The seeded scenarios, which run once for all the tests that judge them."""

import logging

import pytest

from rig import trees

# Each of hundreds of connectors would say that its API is experimental.
logging.getLogger("vllm.distributed").setLevel(logging.ERROR)


@pytest.fixture(scope="session")
def scenarios():
    """Those of scenarios.py, which stock runs too."""
    from families import random_scenario
    from scenarios import FAMILIES

    return [random_scenario(seed) for f in FAMILIES for seed in f.quick_seeds]


@pytest.fixture(scope="session")
def ours(scenarios):
    import outcomes

    return [outcomes.run(scenario) for scenario in scenarios]


@pytest.fixture(scope="session")
def stock(tree):
    """An executor on the release without patches."""
    import outcomes

    with outcomes.process_on(trees.stock(trees.pin_of(tree))) as executor:
        yield executor
