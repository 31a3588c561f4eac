"""Judge by content which patches a tree has, and work out how to add the rest."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from kvpatch.errors import Exit, KvpatchError
from kvpatch.fetch import _cached_sdist
from kvpatch.installer.sandbox import Sandbox
from kvpatch.series import Patch, dependents


class State(str, Enum):
    APPLIED = "applied"
    ABSENT = "absent"
    CONFLICTING = "conflicting"


@dataclass(frozen=True)
class Verdict:
    patch: Patch
    state: State
    tree: str
    """The tree once this patch and those before it are in, as far as they fit."""
    detail: str = ""
    without: tuple[str, ...] = ()
    """The patch's tests and docs that are left out."""


@dataclass(frozen=True)
class Survey:
    verdicts: list[Verdict]
    bare: str
    """The tree with the applied patches taken out of vllm/."""
    found: Collection[str] = ()
    """Every patch of the series that the tree has, wanted or not."""
    certain: bool = True
    """False if what conflicts might yet fit by a merge, which was not tried."""

    def having(self, state: State) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.state is state]

    @property
    def skip_option(self) -> str:
        """The option that leaves out what conflicts. What requires that goes too."""
        out = self.names(State.CONFLICTING)
        patches = [verdict.patch for verdict in self.having(State.CONFLICTING)]
        first = [p.name for p in patches if not _blocked_by(p, out)]
        return f"--skip {','.join(first)}"

    @property
    def _ways_round(self) -> str:
        if self._nothing_fits:
            return "choose other patches"
        return f"apply the rest with `--what-fits` or `{self.skip_option}`"

    @property
    def _nothing_fits(self) -> bool:
        return all(verdict.state is State.CONFLICTING for verdict in self.verdicts)

    def names(self, state: State) -> list[str]:
        return [verdict.patch.name for verdict in self.having(state)]


class _Misfit(KvpatchError):
    """A patch that was asked for doesn't fit."""


def refuse_needed(
    series: Sequence[Patch], found: Collection[str], going: Sequence[Patch]
) -> None:
    """Refuse to revert a patch that one which stays requires."""
    leaving = {patch.name for patch in going if patch.name in found}
    staying = [p for p in dependents(series, leaving) if p.name in found]
    if names := [patch.name for patch in staying if patch.name not in leaving]:
        raise KvpatchError(
            Exit.CONFLICT,
            f"{names[0]} stays, and requires a patch that would go: "
            f"add `--only {','.join(names)}`",
        )


def survey(
    box: Sandbox,
    tree: str,
    wanted: Sequence[Patch],
    checkout: bool,
    *,
    lacking: Collection[str] = (),
    code_first: bool = False,
    offline: bool = False,
) -> Survey:
    """Judge `wanted` on `tree`. A checkout takes tests and docs too, and merges.

    It goes without those that it is `lacking`; with `code_first`, also without those
    that conflict.
    """
    result = _survey(box, tree, wanted, checkout, lacking, False, False)
    if checkout and result.having(State.CONFLICTING):
        # Only now, since a merge may have to download the release.
        if offline and not (
            _cached_sdist(box.pin.version).exists() or box._replay_series()
        ):
            return replace(result, certain=False)
        result = _survey(box, tree, wanted, checkout, lacking, True, code_first)
    return result


def _survey(
    box: Sandbox,
    tree: str,
    wanted: Sequence[Patch],
    checkout: bool,
    lacking: Collection[str],
    three_way: bool,
    code_first: bool,
) -> Survey:
    # A later patch may rewrite an earlier one's lines, so peel from the top.
    applied, bare = set(), tree
    for patch in reversed(box.series):
        code_only = not checkout or bool(box.paths(patch, code_only=True))
        if peeled := _peel(box, bare, patch, code_only, three_way):
            applied.add(patch.name)
            bare = peeled

    verdicts: list[Verdict] = []
    conflicting: set[str] = set()
    for patch in wanted:
        state, detail, without = State.APPLIED, "", []
        if patch.name not in applied:
            detail = _blocked_by(patch, conflicting)
            without = [path for path in box.paths(patch) if path in lacking]
            while not detail:
                attempt = box.attempt(
                    tree,
                    patch,
                    code_only=not checkout,
                    three_way=three_way,
                    without=without,
                )
                if attempt.tree:
                    tree = attempt.tree
                    break
                if code_first and not attempt.trouble.startswith("vllm/"):
                    without.append(attempt.trouble)
                else:
                    detail = f"does not fit {attempt.trouble}"
            state = State.CONFLICTING if detail else State.ABSENT
        if detail:
            conflicting.add(patch.name)
        verdicts.append(Verdict(patch, state, tree, detail, tuple(without)))
    return Survey(verdicts, bare, applied)


def _blocked_by(patch: Patch, conflicting: Collection[str]) -> str:
    return next((f"requires {n}" for n in patch.requires if n in conflicting), "")


def _peel(
    box: Sandbox, tree: str, patch: Patch, code_only: bool, three_way: bool
) -> str | None:
    """Return `tree` without the patch, or None if it doesn't have all of it."""
    back = box.attempt(tree, patch, reverse=True, code_only=code_only)
    if back.tree and back.offset:
        # Where code repeats, a patch can fit both ways. The nearer fit is right.
        forth = box.attempt(tree, patch, code_only=code_only)
        if forth.tree and forth.offset < back.offset:
            return None
    if back.tree or not three_way:
        return back.tree
    if box.attempt(tree, patch, code_only=code_only, three_way=True).tree != tree:
        return None
    return box.attempt(
        tree, patch, reverse=True, code_only=code_only, three_way=True
    ).tree
