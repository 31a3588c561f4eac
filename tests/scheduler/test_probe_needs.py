"""Each probe's stated needs match the layouts that it runs, which are watched here.

`check MODEL` sets a fault aside if the deployment lacks one of its needs. A need too
many hides a fault, and a need too few reports one that the deployment can't reach.
"""

from contextlib import suppress

import pytest

from kvpatch.check.probes import PROBES, needs, planning_faults
from kvpatch.check.probes.registry import Kind
from kvpatch.check.probes.subject import Subject
from kvpatch.sim import Simulator
from kvpatch.sim.capabilities import planner

NAMES = {words: name for name, words in vars(needs).items() if isinstance(words, str)}
# A probe may play a connector's part itself, by the calls that one would make.
MAY_BE_PLAYED = needs.CONNECTORS | {
    needs.CONNECTOR,
    needs.MULTI,
    needs.NIXL_HOST_BUFFER,
    needs.NIXL_READ_BACK,
}
# Most layouts have these for the probe's convenience, so none must account for them.
USUAL = {needs.CACHING, needs.DENSE_RETENTION}
OF_FIELD = {
    "kv_quant_mode": needs.QUANTIZED,
    "block_stride_alignment": needs.OWN_STRIDE,
}


def of_simulator(_, layout, *args, connector=None, **options):
    of_connector = needs.of_connector(connector.__name__) if connector else set()
    return needs.of_layout(layout) | of_connector


def of_override(_, **settings):
    return {needs.DRAFTER} if "num_spec_tokens" in settings else set()


def of_layer(kind, *args, **fields):
    of_fields = {need for name, need in OF_FIELD.items() if fields.get(name)}
    return needs.OF_KIND.get(kind, set()) | of_fields


def of_request(*args, resumable=False, **options):
    return {needs.STREAMING} if resumable else set()


def of_plan(config, layers, *args, **options):
    scheduler = config.scheduler_config
    meets = {
        needs.NO_HYBRID_MANAGER: scheduler.disable_hybrid_kv_cache_manager,
        needs.DRAFT_KV: any(name.startswith("draft") for name in layers),
    }
    return {need for need, is_met in meets.items() if is_met}


def needs_met_by_running(probe, monkeypatch):
    """Return None if the probe builds neither a simulator nor a layer."""
    calls = []

    def watch(owner, name, needs_of):
        original = getattr(owner, name)

        def watched(*args, **options):
            calls.append(needs_of(*args, **options))
            return original(*args, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(Simulator, "__init__", of_simulator)
    watch(Simulator, "request", of_request)
    watch(Subject, "override", of_override)
    watch(planning_faults, "layer", of_layer)
    watch(planner(), "get_kv_cache_groups", of_plan)
    with suppress(Exception):  # test_probes.py sees that each probe answers.
        probe.run()
    return set().union(*calls, {needs.CACHING}) if calls else None


def spelt(some):
    return ", ".join(sorted(NAMES[need] for need in some))


@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.name)
def test_a_probe_states_what_its_layout_has(probe, monkeypatch):
    met = needs_met_by_running(probe, monkeypatch)
    stated = {*probe.needs, *probe.incidental}
    where = f"In the decorator of {probe.run.__module__}.{probe.run.__name__}"
    if met is None:
        is_of_every_deployment = probe.kind is Kind.FAULT and not probe.needs
        assert not is_of_every_deployment, f"{where}, give needs=: it runs no layout"
        return

    absent = stated - needs.with_implied(met) - MAY_BE_PLAYED
    assert not absent, (
        f"{where}, remove {spelt(absent)}: the probe's own layout does without"
    )
    if probe.kind is Kind.FAULT:
        unstated = met - needs.with_implied(stated) - USUAL
        assert not unstated, (
            f"{where}, account for {spelt(unstated)}, which the probe's layout has. "
            "Put each in needs= if the fault can't happen without it, and otherwise "
            "or in doubt in incidental="
        )
