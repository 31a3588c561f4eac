"""docs/patches.md, the patches' trailers and `check` rank a fault alike."""

import re

import pytest
from tiny_vllm import ROOT

from kvpatch.check.probes import PROBES
from kvpatch.check.probes.registry import Kind
from kvpatch.check.verdict import severities_near, severity_of
from kvpatch.pins import all_pins
from kvpatch.series import Severity, read_series

WORST_FIRST = list(Severity)
HEADINGS = {
    "wrong": Severity.WRONG_OUTPUT,
    "crashes": Severity.CRASH,
    "start-up": Severity.CRASH,
    "lost hits": Severity.LOST_HITS,
    "Features": Severity.FEATURE,
}


@pytest.fixture(scope="module")
def documented():
    """Each patch's severity by its heading, and its row."""
    rows = {}
    for section in (ROOT / "docs/patches.md").read_text().split("\n## ")[1:]:
        heading = section.partition("\n")[0]
        for name, row in re.findall(r"(?m)^\| `([\w-]+)`(.*)", section):
            (severity,) = {s for words, s in HEADINGS.items() if words in heading}
            rows[name] = severity, row
    assert rows
    return rows


def test_a_patch_is_listed_under_its_worst_severity(documented):
    patches = [patch for pin in all_pins() for patch in read_series(pin)]
    for name, (severity, row) in documented.items():
        its = {patch.severity for patch in patches if patch.name == name}
        assert min(its, key=WORST_FIRST.index, default=None) is severity, name
        assert len(its) == 1 or re.search(r"0\.\d+\.0", row), f"{name}: say where"


@pytest.mark.parametrize("pin", all_pins(), ids=lambda pin: pin.version)
def test_check_ranks_a_fault_as_the_page_and_its_own_words_do(documented, pin):
    severities = severities_near(pin)
    for probe in PROBES:
        rank = severity_of(probe, severities)
        if probe.kind is Kind.FAULT and probe.name in documented:
            assert rank is documented[probe.name][0], probe.name
        if probe.name.endswith("lost-hit"):
            assert rank is Severity.LOST_HITS, probe.name
