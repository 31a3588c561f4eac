"""Run the probes in the target's interpreter, and read what they found."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from kvpatch import interpreter
from kvpatch.check.probes import PROBES
from kvpatch.check.probes.registry import Kind, Probe, Result
from kvpatch.errors import KvpatchError, UsageError
from kvpatch.pins import all_pins
from kvpatch.series import all_names, named, read_series
from kvpatch.target import Target

TIMEOUT_SECONDS = 600
_ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Finding:
    probe: Probe
    result: Result
    detail: str

    @property
    def as_patched(self) -> bool:
        """Whether vLLM was seen to behave as the patches make it."""
        good = Result.ABSENT if self.probe.kind is Kind.FAULT else Result.PRESENT
        return self.result is good


def select_probes(names: Sequence[str]) -> list[Probe]:
    """Return the named probes and those of the named patches; all for no names."""
    every_series = [read_series(pin) for pin in all_pins()]
    chosen = [] if names else PROBES
    for name in names:
        # A patch that was merged or split has the probes of its other names too.
        same = {name}
        for series in every_series:
            same |= all_names(named(series, {name} & all_names(series)))
        its = [p for p in PROBES if p.name == name or same.intersection(p.patches)]
        if not its:
            raise UsageError(
                f"no probe is called {name!r} or belongs to such a patch: "
                "`kvpatch check` gives the names"
            )
        chosen = [probe for probe in PROBES if probe in its or probe in chosen]
    return sorted(chosen, key=lambda probe: probe.kind)


def run_probes(
    target: Target,
    probes: Sequence[Probe],
    timeout: float = TIMEOUT_SECONDS,
    scheduler_cls: str | None = None,
) -> list[Finding]:
    # vLLM's own variables, such as a retention interval, would change the answers.
    env = {k: v for k, v in os.environ.items() if not k.startswith("VLLM_")}
    replies = interpreter.answers(
        target.python,
        "kvpatch.check.runner:run",
        str(target.root),
        [probe.name for probe in probes],
        scheduler_cls,
        environment=env | _ENVIRONMENT,
        timeout=timeout,
        quiet=True,
    )
    answers, why = {}, ""
    try:
        for name, result, detail in replies:
            answers[name] = result, detail
    except KvpatchError as error:
        why = str(error)
    return [Finding(p, *answers.get(p.name, (Result.UNKNOWN, why))) for p in probes]


def needless_patches(findings: Sequence[Finding]) -> list[str]:
    """Return the patches whose probes all find that vLLM already behaves so."""
    probed = {name for finding in findings for name in finding.probe.patches}
    needed = {n for f in findings if not f.as_patched for n in f.probe.patches}
    return sorted(probed - needed)
