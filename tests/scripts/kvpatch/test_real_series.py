"""The project's own patches, on the real releases."""

import re
import shutil
from dataclasses import replace

import pytest

from kvpatch.check.cures import curing
from kvpatch.check.probes import PROBES
from kvpatch.check.probes.registry import Kind
from kvpatch.check.verdict import patches_near, severity_of
from kvpatch.contents import files_at
from kvpatch.git import AUTHOR_EMAIL, AUTHOR_NAME, Git
from kvpatch.installer.sandbox import sandbox
from kvpatch.installer.survey import State, survey
from kvpatch.maintainer.work import export_series, import_series
from kvpatch.pins import Tier, all_pins
from kvpatch.series import Severity, all_names, closure, read_series
from kvpatch.stock import BRANCH, STOCK, stock_repo

PINS = all_pins()
UPSTREAM_STATUS = re.compile(
    r"Pending|Fixed upstream in \d+(\.\d+)+|Not for upstream \(.+\)"
)
each_pin = pytest.mark.parametrize("pin", PINS, ids=lambda pin: pin.version)
SLOW_BUT_THE_MAIN = [
    pytest.param(pin, id=pin.version, marks=[pytest.mark.slow] * (pin != PINS[0]))
    for pin in PINS
]


def lay_down_sparsely(pin):
    """The whole release is in the commit, and only the series' files are on disk."""
    series = read_series(pin)
    patterns = {f"/{path}" for patch in series for path in patch.files}
    pin.work_tree.mkdir(parents=True)
    git = Git(pin.work_tree)
    git("clone", "--quiet", "--no-checkout", stock_repo(pin), ".")
    git("sparse-checkout", "set", "--no-cone", *patterns)
    git("checkout", "--quiet", "-B", BRANCH, STOCK)


@pytest.fixture(scope="module", params=SLOW_BUT_THE_MAIN)
def imported(request, tmp_path_factory):
    """A pin whose patches were copied and imported, away from the developer's tree."""
    pin = request.param
    project = tmp_path_factory.mktemp("project")
    patches = shutil.copytree(pin.folder.parent, project / "patches")
    copy = replace(pin, folder=patches / pin.folder.name)
    lay_down_sparsely(copy)
    import_series(copy)
    yield copy
    shutil.rmtree(project)


@pytest.mark.needs_vllm
def test_import_then_export_changes_nothing(imported):
    changed = export_series(imported, check=True)
    assert [path for path in changed if path.name != "README.md"] == []


@pytest.mark.needs_vllm
def test_plain_git_am_applies_the_series(imported):
    git = Git(imported.work_tree)
    series = read_series(imported)
    git("checkout", "--quiet", "--detach", STOCK)
    git("am", "--whitespace=error", *(patch.path for patch in series))
    assert git("rev-list", "--count", "stock..") == str(len(series))
    assert git("diff", "patched") == ""
    git("checkout", "--quiet", "patched")


def stock_of(box):
    return box.store(files_at(Git(stock_repo(box.pin)), STOCK, box.paths(*box.series)))


@pytest.mark.needs_vllm
@each_pin
def test_the_series_applies(pin):
    series = read_series(pin)
    with sandbox(pin) as box:
        whole = survey(box, stock_of(box), series, checkout=False)
    assert whole.names(State.ABSENT) == [patch.name for patch in series]


@pytest.mark.needs_vllm
@pytest.mark.parametrize("pin", SLOW_BUT_THE_MAIN)
def test_each_patch_applies_with_only_what_it_requires(pin):
    """And then `status` finds just those, and the rest still go in on top."""
    series = read_series(pin)
    with sandbox(pin) as box:
        stock = stock_of(box)
        whole = survey(box, stock, series, checkout=False)
        for patch in series:
            tree, wanted = stock, closure(series, [patch])
            for step in wanted:
                attempt = box.attempt(tree, step)
                assert attempt.tree, f"{patch.name}: {step.name} in {attempt.trouble}"
                tree = attempt.tree
            found = survey(box, tree, series, checkout=False)
            assert found.names(State.APPLIED) == [step.name for step in wanted]
            assert found.names(State.CONFLICTING) == [], f"after {patch.name}"
            rest = box.changes(whole.verdicts[-1].tree, found.verdicts[-1].tree)
            assert [path for path in rest if path.startswith("vllm/")] == [], patch.name


@each_pin
def test_the_series_lists_every_patch_file(pin):
    listed = {patch.path for patch in read_series(pin)}
    assert listed
    assert listed >= set(pin.folder.glob("*.patch"))


@each_pin
def test_every_patch_is_well_formed(pin):
    series = read_series(pin)
    assert len({patch.subject for patch in series}) == len(series)
    for patch in series:
        paths = patch.files
        assert re.match(r"(\[[^]]+\])+ \w", patch.subject), patch.name
        assert patch.description, patch.name
        assert patch.severity, patch.name
        if patch.kind == "fix":  # Or --fixes would bring a feature.
            assert {p.kind for p in closure(series, [patch])} == {"fix"}, patch.name
        assert pin.tier is Tier.FULL or patch.kind == "fix", patch.name
        assert UPSTREAM_STATUS.fullmatch(patch.upstream_status or ""), patch.name
        assert not re.search(r"(?im)^(\S+-by|Patch-Name):", patch.body), patch.name
        assert f"\nFrom: {AUTHOR_NAME} <{AUTHOR_EMAIL}>\n".encode() in patch.data
        assert any(path.startswith("vllm/") for path in paths), patch.name
        assert any(path.startswith("tests/") for path in paths), patch.name


def test_every_probe_names_real_patches():
    names = all_names(patch for pin in PINS for patch in read_series(pin))
    assert {name for probe in PROBES for name in probe.patches} - names == set()


@each_pin
def test_a_probe_for_a_lost_hit_ranks_as_one(pin):
    severities = patches_near(pin)
    ranks = {severity_of(p, severities) for p in PROBES if p.name.endswith("lost-hit")}
    assert ranks == {Severity.LOST_HITS}


@each_pin
def test_no_cure_brings_a_feature(pin):
    faults = [probe for probe in PROBES if probe.kind is Kind.FAULT]
    series = read_series(pin)
    assert {p.kind for probe in faults for p in curing(series, probe)} == {"fix"}
