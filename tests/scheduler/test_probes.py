"""`kvpatch check` finds on stock the faults that it no longer finds patched."""

from kvpatch.check.probes import PROBES
from kvpatch.check.probes.registry import Kind, Result
from kvpatch.check.run import needless_patches, run_probes
from kvpatch.check.verdict import patches_near, severity_of
from kvpatch.pins import Tier
from kvpatch.series import Severity, all_names, read_series
from kvpatch.target import find_target
from rig import trees


def test_the_probes_tell_stock_from_patched(tree, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pin = trees.pin_of(tree)
    names = all_names(read_series(pin))
    patched = run_probes(find_target(tree), PROBES)
    assert [f for f in patched if f.result is Result.UNKNOWN] == []
    if pin.tier is Tier.FIXES:  # The `patches` stage sees each fail on stock.
        severities = patches_near(pin)
        for finding in patched:
            worst = severity_of(finding.probe, severities) is Severity.WRONG_OUTPUT
            if worst or names >= set(finding.probe.patches):
                assert finding.as_patched, finding
        return

    stock = run_probes(find_target(trees.stock(pin)), PROBES)
    assert [f for f in stock if f.result is Result.UNKNOWN] == []
    assert names.intersection(needless_patches(stock)) == set()
    for before, after in zip(stock, patched, strict=True):
        is_fault = after.probe.kind is Kind.FAULT
        if is_fault or before.as_patched or names >= set(after.probe.patches):
            assert after.as_patched, after
