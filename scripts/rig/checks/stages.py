"""Turns the chosen stages and pins into jobs."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from kvpatch.pins import Pin, Tier, get_pin, pins_by_age
from rig import kernels, trees
from rig.checks import hits, lint, patches, pytests, upstream
from rig.checks.jobs import Job, Result

FOR_FIXES = ("lint", "core", "upstream", "patches")
WITH_SLOW_TESTS = ("scripts", "core", "e2e")
# Which of this project's tests run, in the terms of pytest's -m.
QUICK, SLOW, EVERY = "not slow", "slow", ""


def shared_jobs(stages: Collection[str], marks: str) -> Iterator[Job]:
    if "lint" in stages:
        yield Job("lint", lint.check_ours, 20)
    if "scripts" in stages:
        tree = trees.patched(get_pin())  # The benchmark's and advise's tests need it.
        yield Job("scripts", partial(_suite, marks, tree, "tests/scripts"), 330)


def rebased_jobs(pin: Pin) -> Iterator[Job]:
    """Yield the quick checks for what a rebase breaks without a conflict."""
    pins = pins_by_age()
    earlier = pins[max(pins.index(pin) - 1, 0)]
    tree, stock, old = trees.patched(pin), trees.stock(pin), trees.stock(earlier)
    seeds = partial(_suite, QUICK, tree, "tests/scheduler/test_shadow.py")
    yield Job("lint", partial(lint.check_series, pin, tree), 50)
    yield Job("seeds", seeds, 60)
    yield Job("upstream core", partial(upstream.check, "core", stock, tree), 40)
    yield Job("own tests", partial(patches.check_at_tip, tree), 30)
    yield Job("hits", partial(hits.check, old, stock, tree), 20)


def pin_jobs(
    stages: Collection[str],
    pin: Pin,
    tree: Path,
    patch_names: Sequence[str],
    marks: str,
) -> Iterator[Job]:
    """Yield the jobs for one pin, with `tree` as its patched tree."""
    version, full = pin.version, pin.tier is Tier.FULL
    if "lint" in stages:
        yield Job(f"lint {version}", partial(lint.check_series, pin, tree), 40)
    if "core" in stages:
        # The other files test features.
        files = [""] if full else ["test_shadow.py", "test_probes.py"]
        tests = [f"tests/scheduler/{file}" for file in files]
        yield Job(f"core {version}", partial(_suite, marks, tree, *tests), 350)
    if "upstream" in stages:
        stock = trees.stock(pin)
        for suite in upstream.SUITES:
            run = partial(upstream.check, suite, stock, tree)
            cost = 80 if suite == "connectors" else 20
            yield Job(f"upstream {version} {suite}", run, cost)
    if "patches" in stages:
        yield Job(f"patches {version}", partial(patches.check, pin, patch_names), 200)
    if "e2e" in stages:
        yield Job(f"kernels {version}", partial(_build_kernels, pin), 1000)
        cost = 250 if marks == QUICK else 900
        yield Job(f"e2e {version}", partial(_suite, marks, tree, "tests/engine"), cost)


def _build_kernels(pin: Pin) -> Result:
    kernels.build(pin)
    return Result(passed=1)


def _suite(marks: str, tree: Path, *paths: str) -> Result:
    having = partial(pytests.having, pytests.ours(tree, *paths, "-m", marks))
    result = Result(len(having(pytests.PASSED)), having(pytests.FAILED))
    if not result.passed and not result.failures and marks != SLOW:
        result.failures.append(f"no test ran in {' '.join(paths)}")
    if skipped := having(pytests.SKIPPED):
        result.notes.append(f"{len(skipped)} skipped")
    return result
