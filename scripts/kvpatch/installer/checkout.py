"""Patch a git checkout of vLLM: one commit a patch."""

import re
import shlex
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress

from kvpatch.contents import Files, changed_files, files_at, read_file
from kvpatch.errors import Conflict, KvpatchError
from kvpatch.files import replace_file
from kvpatch.git import AUTHOR_EMAIL
from kvpatch.installer.branch import Branch
from kvpatch.installer.drift import Drift
from kvpatch.installer.sandbox import Sandbox, sandbox
from kvpatch.installer.survey import Misfit, Outcome, State, Survey, survey
from kvpatch.installer.swap import require_writable
from kvpatch.pins import Pin
from kvpatch.series import Patch, read_series, untagged

_ASSISTED = "Assisted-by: an AI model"


class Checkout(Branch):
    """Works out which commits the patches give. Create it under the target's lock."""

    def recorded_pin(self) -> str | None:
        """Return the pin that `apply` last used on this branch.

        Once its commits are reverted, a version that has a series comes first.
        """
        if self.record.pins and not self._recorded_commits():
            with suppress(KvpatchError):
                return self.target.pin().version
        for commit, pin in reversed(self.record.pins.items()):
            found = self.git.attempt("merge-base", "--is-ancestor", commit, self.head)
            if found.returncode == 0:
                return pin
        return None

    def _sandbox(self, pin: Pin) -> AbstractContextManager[Sandbox]:
        return sandbox(pin, self.git.path("objects"))

    def _store(self, box: Sandbox, commit: str, edited: Sequence[str] = ()) -> str:
        files = files_at(self.git, commit, box.paths(*box.series))
        files |= {path: read_file(self.root / path) for path in edited if path in files}
        return box.store(files)

    def status(self, pin: Pin, wanted: Sequence[Patch]) -> Survey:
        with self._sandbox(pin) as box:
            hidden = self._hidden_edits(box.paths(*box.series))
            tree = self._store(box, self.head, self.git.edited_files() + hidden)
            return self._survey(box, wanted, tree)

    def survey_unpatched(self, pin: Pin) -> Survey:
        """Judge the series' code, with no merge, on the branch before any `apply`."""
        made = [f"{commit}^" for commit in self._recorded_commits().values()]
        with self._sandbox(pin) as box:
            tree = self._store(box, [*made, self.head][0])
            return survey(box, tree, box.series, checkout=False)

    def _survey(
        self,
        box: Sandbox,
        wanted: Sequence[Patch],
        tree: str | None = None,
        what_fits: bool = False,
        offline: bool = False,
    ) -> Survey:
        """Judge `tree`, or else HEAD.

        A test or a page is left out if the branch lacks it, or its top folder.
        """
        extras = [p for p in box.paths(*box.series) if not p.startswith("vllm/")]
        tops = {path.partition("/")[0] for path in extras}
        listing = self.git("ls-tree", "-r", "-z", "--name-only", self.head, "--", *tops)
        tracked = set(listing.split("\0"))
        kept = {path.partition("/")[0] for path in tracked}
        added = (path for patch in box.series for path in patch.added_files)
        new = {path for path in added if path.partition("/")[0] in kept}
        lacking = set(extras) - tracked - new
        drift = Drift(self.target, box.series) if what_fits else None
        tree = tree or self._store(box, self.head)
        return survey(box, tree, wanted, True, lacking, drift, offline)

    def apply(self, pin: Pin, wanted: Sequence[Patch], args: Namespace) -> Outcome:
        self._prepare(args.dry_run)
        sign = f"Signed-off-by: {self._require_identity()}" if args.signoff else ""
        with self._sandbox(pin) as box:
            plan = self._survey(box, wanted, what_fits=args.what_fits)
            if len(plan.having(State.APPLIED)) < len(wanted):
                self._refuse_older_series(box)
            if plan.reasons and (plan.nothing_fits or not args.what_fits):
                raise self._conflict(box, plan, args.dry_run)
            steps = [(p.message_with(sign), files) for p, files in plan.steps(box)]
        files = sorted({path for _, changes in steps for path in changes})
        self._require_room(files)
        if steps and not args.dry_run:
            commits = self._commit(self.head, steps, as_project=True)
            self._move(commits[-1], dict.fromkeys(commits, pin.version))
        return plan.outcome(files)

    def propose(
        self, branch: str, pin: Pin, wanted: Sequence[Patch], signoff: bool
    ) -> Outcome:
        """Switch to a new branch with the user's commits, unless none is needed."""
        self._prepare(dry_run=False)
        user = self._require_identity()
        trailers = [_ASSISTED, f"Signed-off-by: {user}"] if signoff else [_ASSISTED]
        with self._sandbox(pin) as box:
            plan = self._survey(box, wanted, what_fits=True)
            steps = [
                ("\n".join([p.subject, "", p.description, "", *trailers, ""]), files)
                for p, files in plan.steps(box)
            ]
        for name, why in plan.reasons.items():
            by_hand = self.target.command("apply", "--pin", pin.version, "--only", name)
            raise Conflict(
                f"{name} {why}: start from vLLM {pin.version}, or merge it by hand "
                f"as `{by_hand}` says"
            )
        if steps:
            tip = self._commit(self.head, steps, as_project=False)[-1]
            self.git("switch", "--quiet", "--create", branch, tip)
        return plan.outcome([])

    def _conflict(self, box: Sandbox, plan: Survey, dry_run: bool) -> KvpatchError:
        """Store what `git am -3` needs to reach the conflict, and say how to go on."""
        first, *_ = plan.having(State.CONFLICTING)
        by_hand = "leave out --dry-run for a `git am` command to merge it by hand"
        if not dry_run:
            there = (State.APPLIED, State.FIXED)
            missing = [v.patch for v in plan.verdicts if v.state not in there]
            mailbox = self.folder / "missing.mbox"
            require_writable([mailbox])
            self.git("unpack-objects", "-q", stdin=box.merging.bases(missing))
            self.folder.mkdir(exist_ok=True)
            replace_file(mailbox, box.merging.mailbox(missing))
            without = sorted({path for v in plan.verdicts for path in v.without})
            tops = self.git("ls-tree", "--name-only", self.head).splitlines()
            patterns = dict.fromkeys(
                path if (top := path.partition("/")[0]) in tops else f"{top}/*"
                for path in without
            )
            words = [*(f"--exclude={pattern}" for pattern in patterns), str(mailbox)]
            by_hand = f"merge by hand there with `git am -3 -k {shlex.join(words)}`"
        rest = plan.ways_round
        if plan.nothing_fits and not first.detail.startswith("does not fit vllm/"):
            rest = "take its code alone with `--what-fits`"
        return Misfit(
            f"{first.patch.name} {first.detail} in {self.root}: {rest}, or {by_hand}"
        )

    def _has_older_series(self, box: Sandbox, offline: bool = False) -> bool:
        is_foreign = self._has_foreign_commits(box.series)
        if is_foreign and self._survey(box, box.series, offline=offline).reasons:
            return True
        if not (made := self._recorded_commits()):
            return False
        ours = [patch for patch in box.series if patch.title in made]
        tree = self._store(box, [*made.values()][-1])
        then = self._survey(box, ours, tree, offline=offline)
        return len(then.having(State.APPLIED)) < len(made)

    def _has_foreign_commits(self, series: Sequence[Patch]) -> bool:
        """Whether a commit of the project's has a message that this series lacks.

        That tells an older series in a clone or after a rebase, where no record does.
        """
        texts = {patch.title: patch.description for patch in series}
        for subject, commit in self._unreverted(self.head).items():
            if commit not in self.record.pins:
                (entry,) = self.git.log("%P%n%b", "-1", commit)
                parents, _, body = entry.partition("\n")
                if parents and (subject not in texts or texts[subject] not in body):
                    return True
        return False

    def _refuse_older_series(self, box: Sandbox) -> None:
        """A new text of a patch must not go on top of its old one."""
        if self._has_older_series(box):
            raise Conflict(
                f"{self.root} has the commits of another series: "
                f"run `{self.target.command('revert')}`, "
                "then this command again"
            )

    def foresee(self, pin: Pin) -> Survey | None:
        """Judge as `apply --what-fits` would, offline. None if `revert` comes first."""
        with self._sandbox(pin) as box:
            if self._has_older_series(box, offline=True):
                return None
            return self._survey(box, box.series, what_fits=True, offline=True)

    def revert(self, pin: Pin, only: Sequence[Patch], dry_run: bool) -> Outcome:
        """Drop our commits from the tip; undo those further down with new commits."""
        self._prepare(dry_run)
        series = read_series(pin)
        chosen = {p.title: p.name for p in (only or series)}
        droppable = set(self.record.pins)
        if only:
            with self._sandbox(pin) as box:
                self._refuse_older_series(box)
                self._survey(box, series).refuse_needed(series, only)
            droppable = {c for s, c in self._recorded_commits().items() if s in chosen}
        base = self.head
        while base in droppable and not self._is_published(base):
            base = self.git("rev-parse", f"{base}^")

        left = self._unreverted(base)
        with self._sandbox(pin) as box:
            commits = {s: c for s, c in left.items() if s in chosen or not only}
            steps, there = self._undo(box, base, commits)
        files = {path for _, changes in steps for path in changes}
        files.update(changed_files(self.git, self.head, base))
        self._require_room(sorted(files))
        undone = self.git.log("%s", "--reverse", f"{base}..{self.head}")
        undone = [untagged(subject) for subject in [*undone, *dict(steps)]]
        if (steps or base != self.head) and not dry_run:
            reverts = [(f'Revert "{subject}"\n', changes) for subject, changes in steps]
            self._move([base, *self._commit(base, reverts, as_project=False)][-1], {})
        reverted = [name for subject, name in chosen.items() if subject in undone]
        reverted += [subject for subject in undone if subject not in chosen]
        kept = [name for s, name in chosen.items() if name in there and s not in left]
        return Outcome(reverted, kept, sorted(files))

    def _undo(
        self, box: Sandbox, base: str, commits: Mapping[str, str]
    ) -> tuple[list[tuple[str, Files]], Collection[str]]:
        """Return the subject and changes of each revert, and the patches in `base`."""
        plan = self._survey(box, box.series, self._store(box, base))
        verdicts = {v.patch.title: v for v in plan.verdicts}
        patches: list[tuple[Patch, State | None, list[str]]] = []
        current = not self._has_foreign_commits(box.series)
        for subject, commit in reversed([*commits.items()]):
            verdict = verdicts.get(subject)
            state = verdict.state if verdict else None
            amendable = current and commit not in self.record.pins
            if verdict and state is State.APPLIED and amendable:
                # Whatever else was amended into the commit stays.
                own = self.git("diff-tree", "-r", "-z", "--name-only", commit)
                absent = set(box.paths(verdict.patch)).difference(own.split("\0"))
                without = sorted(p for p in absent if not p.startswith("vllm/"))
                patches.append((verdict.patch, state, without))
            else:  # Its own diff, which may be that of an older series.
                name = verdict.patch.name if verdict else commit[:12]
                if (patch := self._as_patch(commit, name)).data:  # A root has none.
                    patches.append((patch, state, []))
        paths = box.paths(*(patch for patch, *_ in patches))
        tree = box.store(files_at(self.git, base, paths))
        steps = []
        for patch, state, without in patches:
            attempt = box.attempt(
                tree, patch, reverse=True, three_way=True, without=without
            )
            if attempt.tree is None and state is not State.ABSENT:
                raise Conflict(
                    f"later commits changed the lines of {patch.name} in "
                    f"{attempt.trouble}: undo it by hand with `git revert`"
                )
            if attempt.tree and (changes := box.changes(tree, attempt.tree)):
                steps.append((patch.subject, changes))
                tree = attempt.tree
        return steps, plan.found

    def _as_patch(self, commit: str, name: str) -> Patch:
        data = self.git.raw("diff-tree", "--patch", "--full-index", "--binary", commit)
        return Patch(name, self.root, data, self.git.log("%s", "-1", commit)[0], "")

    def _unreverted(self, tip: str) -> dict[str, str]:
        """Return the project's commits, however they got here, that no revert follows.

        The keys are their subjects, the oldest first.
        """
        commits: dict[str, str] = {}
        for entry in self.git.log("%H %ae %s", "--reverse", tip):
            commit, author, subject = entry.split(" ", 2)
            if undone := re.fullmatch(r'Revert "(.*)"', subject):
                commits.pop(untagged(undone[1]), None)
            elif author == AUTHOR_EMAIL:
                commits[untagged(subject)] = commit
        return commits

    def _recorded_commits(self) -> dict[str, str]:
        """Return those of them that are exactly as `apply` made them."""
        commits = self._unreverted(self.head)
        return {s: c for s, c in commits.items() if c in self.record.pins}

    def _is_published(self, commit: str) -> bool:
        return bool(self.git("for-each-ref", "--contains", commit, "refs/remotes"))
