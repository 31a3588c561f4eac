"""Patch a git checkout of vLLM: one commit a patch."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from kvpatch.contents import Files, changed_files, files_at, read_file
from kvpatch.errors import Exit, KvpatchError
from kvpatch.files import replace_file
from kvpatch.git import AUTHOR_EMAIL
from kvpatch.installer.branch import Branch
from kvpatch.installer.drift import Drift
from kvpatch.installer.outcome import Outcome
from kvpatch.installer.sandbox import Sandbox, sandbox
from kvpatch.installer.survey import Misfit, State, Survey, refuse_needed, survey
from kvpatch.installer.swap import require_writable
from kvpatch.pins import Pin
from kvpatch.series import Patch, untagged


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

    @contextmanager
    def _sandbox(self, pin: Pin, series: Sequence[Patch]) -> Iterator[Sandbox]:
        with sandbox(pin, series, self.git.path("objects")) as box:
            yield box

    def _store(self, box: Sandbox, commit: str, edited: Sequence[str] = ()) -> str:
        files = files_at(self.git, commit, box.paths(*box.series))
        files |= {path: read_file(self.root / path) for path in edited if path in files}
        return box.store(files)

    def status(
        self, pin: Pin, series: Sequence[Patch], wanted: Sequence[Patch]
    ) -> Survey:
        with self._sandbox(pin, series) as box:
            edited = self.git.edited_files() + self._hidden_edits(box.paths(*series))
            tree = self._store(box, self.head, edited)
            return self._survey(box, tree, wanted)

    def survey_unpatched(self, pin: Pin, series: Sequence[Patch]) -> Survey:
        """Judge the series' code, with no merge, on the branch before any `apply`."""
        made = [f"{commit}^" for commit in self._recorded_commits().values()]
        with self._sandbox(pin, series) as box:
            tree = self._store(box, [*made, self.head][0])
            return survey(box, tree, series, checkout=False)

    def _survey(
        self,
        box: Sandbox,
        tree: str,
        wanted: Sequence[Patch],
        drift: Drift | None = None,
        offline: bool = False,
    ) -> Survey:
        """A test or a page is left out if the branch lacks it, or its top folder."""
        extras = [p for p in box.paths(*box.series) if not p.startswith("vllm/")]
        tops = {path.partition("/")[0] for path in extras}
        listing = self.git("ls-tree", "-r", "-z", "--name-only", self.head, "--", *tops)
        tracked = set(listing.split("\0"))
        lacking = [path for path in extras if path not in tracked]
        if lacking:
            kept = {path.partition("/")[0] for path in tracked}
            new = {path for patch in box.series for path in patch.added_files}
            lacking = [
                p for p in lacking if p not in new or p.split("/")[0] not in kept
            ]
        return survey(
            box, tree, wanted, True, lacking=lacking, drift=drift, offline=offline
        )

    def apply(
        self,
        pin: Pin,
        series: Sequence[Patch],
        wanted: Sequence[Patch],
        *,
        dry_run: bool = False,
        signoff: bool = False,
        what_fits: bool = False,
    ) -> Outcome:
        self._prepare(dry_run)
        sign = f"Signed-off-by: {self._require_identity()}" if signoff else ""
        with self._sandbox(pin, series) as box:
            tree = self._store(box, self.head)
            drift = Drift(self.target, series) if what_fits else None
            plan = self._survey(box, tree, wanted, drift)
            if len(plan.having(State.APPLIED)) < len(wanted):
                self._refuse_older_series(box)
            misfits = plan.having(State.CONFLICTING)
            if misfits and (plan.nothing_fits or not what_fits):
                raise self._conflict(box, plan, dry_run)
            steps = [
                (p.message_with(sign), files) for p, files in plan.steps(box, tree)
            ]
        files = sorted({path for _, changes in steps for path in changes})
        self._require_room(files)
        if steps and not dry_run:
            commits = self._commit(self.head, steps, as_project=True)
            self._move(commits[-1], dict.fromkeys(commits, pin.version))
        new = plan.names(State.ABSENT)
        return Outcome(
            new,
            plan.names(State.APPLIED),
            files,
            [*plan.found, *new],
            plan.reasons,
            plan.names(State.FIXED),
            plan.files_left_out,
        )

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
            Exit.CONFLICT,
            f"{first.patch.name} {first.detail} in {self.root}: {rest}, or {by_hand}",
        )

    def _has_older_series(self, box: Sandbox, offline: bool = False) -> bool:
        if self._has_foreign_commits(box.series):
            plan = self._survey(
                box, self._store(box, self.head), box.series, offline=offline
            )
            if plan.having(State.CONFLICTING):
                return True
        if not (made := self._recorded_commits()):
            return False
        ours = [patch for patch in box.series if patch.title in made]
        then = self._survey(
            box, self._store(box, [*made.values()][-1]), ours, offline=offline
        )
        return len(then.having(State.APPLIED)) < len(made)

    def _has_foreign_commits(self, series: Sequence[Patch]) -> bool:
        """Whether a commit of the project's has a message that this series lacks.

        That tells an older series in a clone or after a rebase, where no record does.
        """
        texts = {patch.title: patch.description for patch in series}
        for subject, commit in self._unreverted(self.head).items():
            if commit not in self.record.pins:
                parents, _, body = self.git.log("%P%n%b", "-1", commit)[0].partition(
                    "\n"
                )
                if parents and (subject not in texts or texts[subject] not in body):
                    return True
        return False

    def _refuse_older_series(self, box: Sandbox) -> None:
        """A new text of a patch must not go on top of its old one."""
        if self._has_older_series(box):
            raise KvpatchError(
                Exit.CONFLICT,
                f"{self.root} has the commits of another series: "
                f"run `{self.target.command('revert')}`, "
                "then this command again",
            )

    def foresee(self, pin: Pin, series: Sequence[Patch]) -> Survey | None:
        """Judge as `apply --what-fits` would, offline. None if `revert` comes first."""
        with self._sandbox(pin, series) as box:
            if self._has_older_series(box, offline=True):
                return None
            tree = self._store(box, self.head)
            return self._survey(
                box, tree, series, Drift(self.target, series), offline=True
            )

    def revert(
        self,
        pin: Pin,
        series: Sequence[Patch],
        *,
        dry_run: bool = False,
        only: Sequence[Patch] = (),
    ) -> Outcome:
        """Drop our commits from the tip; undo those further down with new commits."""
        self._prepare(dry_run)
        chosen = {p.title: p.name for p in (only or series)}
        droppable = set(self.record.pins)
        if only:
            with self._sandbox(pin, series) as box:
                self._refuse_older_series(box)
                now = self._survey(box, self._store(box, self.head), series)
            refuse_needed(series, now.found, only)
            droppable = {c for s, c in self._recorded_commits().items() if s in chosen}
        base = self.head
        while base in droppable and not self._is_published(base):
            base = self.git("rev-parse", f"{base}^")

        left = self._unreverted(base)
        with self._sandbox(pin, series) as box:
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
        plan = self._survey(box, self._store(box, base), box.series)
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
                raise KvpatchError(
                    Exit.CONFLICT,
                    f"later commits changed the lines of {patch.name} in "
                    f"{attempt.trouble}: undo it by hand with `git revert`",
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
