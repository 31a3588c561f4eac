"""Carry patches from one release's series to another's."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from kvpatch.errors import Unavailable, UsageError, note
from kvpatch.files import locked
from kvpatch.git import Git, complaint
from kvpatch.maintainer.rebase import committed_names, fetch_stock, start_pin
from kvpatch.maintainer.work import export_series, import_series, scripts_test
from kvpatch.pins import Pin, Tier, all_pins, get_pin, patches_dir, pins_near
from kvpatch.series import Patch, Severity, name_of, read_series
from kvpatch.stock import commit_series


class Step(str, Enum):
    PICKED = "picked"
    PRESENT = "already in the series"
    UPSTREAM = "already in the release"
    CONFLICT = "conflict"
    NOT_TRIED = "not tried"


@dataclass(frozen=True)
class Backport:
    pin: Pin
    name: str
    result: Step
    conflicts: list[str] = field(default_factory=list)


def backport_patches(
    names: Sequence[str], version: str, source: Pin | None = None
) -> list[Backport]:
    """Put the patches on top of a release's series, up to the first conflict.

    Each comes from `source`, or else from the nearest release that has it. A
    release with no series yet gets one, for fixes only.
    """
    names = [name_of(name) for name in names]
    patches = [_find(name, [source] if source else all_pins())[1][-1] for name in names]
    if version.removeprefix("v") not in [pin.version for pin in all_pins()]:
        remedy = f"carry the whole series with `kvpatch rebase {version}`"
        for patch in patches:
            _refuse_feature(patch, version, remedy)
        start_pin(replace(get_pin(), tier=Tier.FIXES), version)
    pin = get_pin(version)
    git = Git(import_series(pin))
    git.refuse_edits()
    return list(_carry(git, pin, names, [source] if source else pins_near(pin)))


def _carry(
    git: Git, pin: Pin, names: Sequence[str], sources: Sequence[Pin]
) -> Iterator[Backport]:
    export_series(pin)  # A conflict may have been resolved since the last run.
    for number, name in enumerate(names, 1):
        if name in committed_names(git):
            yield Backport(pin, name, Step.PRESENT)
            continue
        with locked(git.cwd.parent):
            step = _pick(git, pin, *_find(name, sources))
        yield Backport(pin, name, step, git.unmerged_files())
        if step is Step.CONFLICT:
            yield from (Backport(pin, n, Step.NOT_TRIED) for n in names[number:])
            return
        export_series(pin)


def _find(name: str, sources: Sequence[Pin]) -> tuple[Pin, list[Patch]]:
    """Return the first source that has the patch, and its series up to the patch."""
    for source in sources:
        series = read_series(source)
        for count, patch in enumerate(series, 1):
            if patch.name == name:
                return source, series[:count]
    raise UsageError(
        f"there is no patch {name!r} to take: `kvpatch list --pin VERSION` "
        "gives the names"
    )


def _refuse_feature(patch: Patch, version: str, remedy: str) -> None:
    if patch.severity is Severity.FEATURE:
        raise UsageError(
            f"{patch.name} is a feature, and {version} takes fixes only: leave "
            f"it out, or {remedy}"
        )


def _pick(git: Git, pin: Pin, source: Pin, prefix: Sequence[Patch]) -> Step:
    *earlier, patch = prefix
    if pin.tier is Tier.FIXES:
        remedy = f"change the tier in {patches_dir() / 'pins'} to `full`"
        _refuse_feature(patch, pin.version, remedy)
    note(f"taking {patch.name} from {source.version} to {pin.version}")
    patch = _requiring_only(patch, committed_names(git))
    commit = commit_series(git, [*earlier, patch], fetch_stock(git, source))
    result = git.attempt("-c", "merge.conflictStyle=diff3", "cherry-pick", commit)
    if result.returncode == 0:
        return Step.PICKED
    if git.unmerged_files():
        return Step.CONFLICT
    if not git.operation():
        raise Unavailable(
            f"git cherry-pick failed in {git.cwd} ({complaint(result)}): "
            "mend that and run again"
        )
    git("cherry-pick", "--skip")  # It would change nothing.
    return Step.UPSTREAM


def _requiring_only(patch: Patch, present: set[str | None]) -> Patch:
    """The release may have a required fix already. The patch's tests will tell."""
    kept = [name for name in patch.requires if name in present]
    if kept == patch.requires:
        return patch
    missing = [name for name in patch.requires if name not in kept]
    note(f"trying it without {', '.join(missing)}, which it requires there")
    body = re.sub(r"(?m)^Requires:.*(\n[ \t]+\S.*)*\n?", "", patch.body).strip()
    trailer = f"Requires: {', '.join(kept)}" if kept else ""
    message = replace(patch, body=body).message_with(trailer)
    return replace(patch, body=message.partition("\n\n")[2].strip())


def run_tests(backports: Sequence[Backport]) -> bool:
    """Whether each patch's tests fail without it and pass with it, on its release."""
    options = [f"--pin={version}" for version in {b.pin.version for b in backports}]
    options += [f"--patch={name}" for name in {b.name for b in backports}]
    return scripts_test(*sorted(options))
