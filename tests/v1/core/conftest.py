"""The seeded scenarios, which run once for all the tests that judge them."""

import logging

import pytest

from rig import trees

SEEDS = 400
OFFLOAD_SEEDS = 100

# Each of hundreds of connectors would say that its API is experimental.
logging.getLogger("vllm.distributed").setLevel(logging.ERROR)


@pytest.fixture(scope="session")
def scenarios():
    from scenarios import FIRST_OFFLOAD_SEED, random_scenario

    offloading = range(FIRST_OFFLOAD_SEED, FIRST_OFFLOAD_SEED + OFFLOAD_SEEDS)
    return [random_scenario(seed) for seed in (*range(SEEDS), *offloading)]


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
