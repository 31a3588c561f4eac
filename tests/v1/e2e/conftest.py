import pytest

from rig import kernels, models, preload, trees
from rig.engine import Engine


@pytest.fixture(scope="session")
def pin(tree):
    return trees.pin_of(tree)


@pytest.fixture(scope="session")
def start(tree, pin):
    """Return a function that starts a model on the tree under test."""
    preload.libraries()

    def start(model, *, tree=tree, kind=Engine, config=None, **options):
        folder = models.build(model, **config or {})
        return kind(tree, kernels.build(pin), folder, **options)

    return start
