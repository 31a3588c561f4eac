from pathlib import Path

import pytest
from meddling import MeddlingEngine

from rig import environment, kernels, models, trees

RETENTION = "prefix_cache_retention_interval"


@pytest.fixture(scope="session")
def pin(tree):
    return trees.pin_of(tree)


@pytest.fixture(scope="session")
def start(tree, pin):
    """Return a function that starts a model, or its folder, on the tree under test."""
    environment.preload()

    def start(model, *, tree=tree, kind=MeddlingEngine, config=None, **options):
        folder = (
            model if isinstance(model, Path) else models.build(model, **config or {})
        )
        with pytest.MonkeyPatch.context() as patch:
            if pin.version == "0.28.0":
                # That release has a variable for it, and is dense without.
                interval = options.pop(RETENTION, None)
                if interval is not None:
                    patch.setenv(f"VLLM_{RETENTION.upper()}", str(interval))
            return kind(tree, kernels.build(pin), folder, **options)

    return start
