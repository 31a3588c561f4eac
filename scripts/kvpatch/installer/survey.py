"""Judge by content which patches a tree has, and work out how to add the rest."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial

from kvpatch.contents import Files
from kvpatch.errors import Conflict
from kvpatch.installer.drift import Drift
from kvpatch.installer.sandbox import Sandbox
from kvpatch.series import Patch, dependents


class State(str, Enum):
    APPLIED = "applied"
    ABSENT = "absent"
    CONFLICTING = "conflicting"
    FIXED = "fixed upstream"
    """Only `--what-fits` tells this from the other states."""


@dataclass(frozen=True)
class Verdict:
    patch: Patch
    state: State
    tree: str
    """The tree once this patch and those before it are in, as far as they fit."""
    detail: str = ""
    without: tuple[str, ...] = ()
    """The patch's tests and docs that are left out."""
    met: bool = False
    """Although it conflicts, what requires it may go in."""


@dataclass(frozen=True)
class Outcome:
    """What `apply` and `revert` report."""

    changed: list[str] = field(default_factory=list)
    """The patches that this run applied, or reverted."""
    unchanged: list[str] = field(default_factory=list)
    """The patches that were applied before, and still are."""
    files: list[str] = field(default_factory=list)
    """The files that this run replaced, added or removed."""
    in_place: list[str] = field(default_factory=list)
    """After `apply`: every patch of the series that the tree has, asked for or not."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each patch that was asked for, and doesn't fit, doesn't."""
    fixed_upstream: list[str] = field(default_factory=list)
    """The fixes that were left out because the tree has upstream's."""
    files_left_out: list[str] = field(default_factory=list)
    """The tests and docs that a checkout did not take."""
    taken_off: list[str] = field(default_factory=list)
    """The recorded patches of another series that nothing now stands in for."""


@dataclass(frozen=True)
class Survey:
    verdicts: list[Verdict]
    start: str
    """The tree that was judged."""
    bare: str
    """The tree with the applied patches taken out of vllm/."""
    found: Collection[str] = ()
    """Every patch of the series that the tree has, wanted or not."""
    certain: bool = True
    """False if what conflicts might yet fit by a merge, which was not tried."""

    def having(self, state: State) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.state is state]

    @property
    def reasons(self) -> dict[str, str]:
        """Why each patch that conflicts does."""
        return {v.patch.name: v.detail for v in self.having(State.CONFLICTING)}

    @property
    def end(self) -> str:
        return self.verdicts[-1].tree if self.verdicts else self.start

    def steps(self, box: Sandbox) -> Iterator[tuple[Patch, Files]]:
        """Yield each patch that is to go in, and the files that it changes."""
        before = self.start
        for verdict in self.having(State.ABSENT):
            yield verdict.patch, box.changes(before, verdict.tree)
            before = verdict.tree

    def outcome(self, files: list[str]) -> Outcome:
        """Return what taking those steps comes to."""
        new, had, fixed = map(self.names, (State.ABSENT, State.APPLIED, State.FIXED))
        without = {path for v in self.having(State.ABSENT) for path in v.without}
        on = [*self.found, *new]
        return Outcome(new, had, files, on, self.reasons, fixed, sorted(without))

    @property
    def ways_round(self) -> str:
        if self.nothing_fits:
            return "choose other patches"
        # What requires a patch that is skipped goes too.
        patches = [verdict.patch for verdict in self.having(State.CONFLICTING)]
        first = [p.name for p in patches if not _blocked_by(p, self.reasons)]
        return f"apply the rest with `--what-fits` or `--skip {','.join(first)}`"

    @property
    def nothing_fits(self) -> bool:
        fitting = self.having(State.APPLIED) + self.having(State.ABSENT)
        return bool(self.having(State.CONFLICTING)) and not fitting

    def refuse_needed(self, series: Sequence[Patch], going: Sequence[Patch]) -> None:
        """Refuse to revert a patch that one which stays requires."""
        leaving = {patch.name for patch in going if patch.name in self.found}
        staying = [p for p in dependents(series, leaving) if p.name in self.found]
        if names := [patch.name for patch in staying if patch.name not in leaving]:
            raise Conflict(
                f"{names[0]} stays, and requires a patch that would go: "
                f"add `--only {','.join(names)}`"
            )

    def names(self, state: State) -> list[str]:
        return [verdict.patch.name for verdict in self.having(state)]


class Misfit(Conflict):
    """A patch that was asked for doesn't fit."""


def survey(
    box: Sandbox,
    tree: str,
    wanted: Sequence[Patch],
    checkout: bool,
    lacking: Collection[str] = (),
    drift: Drift | None = None,
    offline: bool = False,
) -> Survey:
    """Judge `wanted` on `tree`. A checkout takes tests and docs too, and merges.

    It goes without those that it is `lacking`. With `drift`, which stands for
    `--what-fits`, it also goes without those that conflict.
    """
    judge = _Judge(box, checkout, lacking, drift)
    result = judge.survey(tree, wanted)
    if checkout and result.having(State.CONFLICTING):
        # Only now, since a merge may have to download the release.
        if offline and box.merging.needs_download:
            return replace(result, certain=False)
        result = replace(judge, three_way=True).survey(tree, wanted)
    return result


@dataclass(frozen=True)
class _Judge:
    box: Sandbox
    checkout: bool
    lacking: Collection[str]
    drift: Drift | None
    three_way: bool = False

    def survey(self, start: str, wanted: Sequence[Patch]) -> Survey:
        applied, bare = self._find(start, self.box.series)
        verdicts: list[Verdict] = []
        conflicting: set[str] = set()
        for patch in wanted:
            tree = verdicts[-1].tree if verdicts else start
            if patch.name in applied:
                verdict = Verdict(patch, State.APPLIED, tree)
            elif self.drift and self.drift.has_upstreams_fix(patch):
                verdict = Verdict(patch, State.FIXED, tree)
            elif blocked := _blocked_by(patch, conflicting):
                verdict = Verdict(patch, State.CONFLICTING, tree, blocked)
            else:
                verdict = self._try(tree, patch)
            if verdict.state is State.CONFLICTING and not verdict.met:
                conflicting.add(patch.name)
            verdicts.append(verdict)
        return Survey(verdicts, start, bare, applied)

    def _find(self, tree: str, candidates: Sequence[Patch]) -> tuple[set[str], str]:
        """Return the patches that the tree has, and the tree without them."""
        # A later patch may rewrite an earlier one's lines, so peel from the top.
        found, bare = set(), tree
        for patch in reversed(candidates):
            has_code = bool(self.box.paths(patch, code_only=True))
            code_only = has_code or not self.checkout
            if peeled := _peel(self.box, bare, patch, code_only, self.three_way):
                found.add(patch.name)
                bare = peeled
        # One that only deletes lines of a feature also seems to be in without it.
        absent = {p.name for p in self.box.series if p.kind == "feature"} - found
        # Such a find can hide others, so the lowest in doubt goes first.
        for patch in candidates:
            if patch.name in found and absent.intersection(patch.requires):
                return self._find(tree, [p for p in candidates if p != patch])
        return found, bare

    def _try(self, tree: str, patch: Patch) -> Verdict:
        box, drift = self.box, self.drift
        apply = partial(
            box.attempt, code_only=not self.checkout, three_way=self.three_way
        )
        # A checkout has a merge left to try.
        is_last_try = self.three_way or not self.checkout
        without = [path for path in box.paths(patch) if path in self.lacking]
        while True:
            attempt = apply(tree, patch, without=without)
            in_code = attempt.trouble.startswith("vllm/")
            if attempt.tree or in_code or not (drift and is_last_try):
                break
            without.append(attempt.trouble)
        detail = "" if attempt.tree else f"does not fit {attempt.trouble}"
        if attempt.tree and drift:
            detail = drift.clash(box.files(tree), box.files(attempt.tree))
        if attempt.tree and not detail:
            return Verdict(patch, State.ABSENT, attempt.tree, "", tuple(without))
        met = bool(drift and is_last_try and drift.meets_anyway(patch))
        if met:
            detail += ", but its probes find no fault, so it counts as met"
        return Verdict(patch, State.CONFLICTING, tree, detail, tuple(without), met)


def _blocked_by(patch: Patch, conflicting: Collection[str]) -> str:
    return next((f"requires {n}" for n in patch.requires if n in conflicting), "")


def _peel(
    box: Sandbox, tree: str, patch: Patch, code_only: bool, three_way: bool
) -> str | None:
    """Return `tree` without the patch, or None if it doesn't have all of it."""
    apply = partial(box.attempt, tree, patch, code_only=code_only)
    back = apply(reverse=True)
    if back.tree and back.offset:
        # Where code repeats, a patch can fit both ways. The nearer fit is right.
        forth = apply()
        if forth.tree and forth.offset < back.offset:
            return None
    if not back.tree and three_way and apply(three_way=True).tree == tree:
        back = apply(reverse=True, three_way=True)
    return back.tree
