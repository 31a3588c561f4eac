"""Patch a vLLM that is plain files: an installed wheel or an unpacked sdist."""

import shutil
from argparse import Namespace
from collections.abc import Collection, Sequence
from dataclasses import replace

from kvpatch.contents import Files, read_file
from kvpatch.errors import Conflict, UsageError
from kvpatch.installer.drift import Drift
from kvpatch.installer.installed import Entry, InstalledFiles, Record, sha256
from kvpatch.installer.sandbox import Sandbox, sandbox
from kvpatch.installer.survey import Misfit, Outcome, State, Survey, survey
from kvpatch.pins import Pin
from kvpatch.series import Patch, all_names, closure, named


class Install(InstalledFiles):
    """Works out which files the patches give. Create it under the target's lock."""

    def status(self, pin: Pin, wanted: Sequence[Patch]) -> Survey:
        with sandbox(pin) as box:
            return self._survey_now(box, wanted)

    def survey_unpatched(self, pin: Pin, what_fits: bool = False) -> Survey:
        """Judge the series on the files as they were before any `apply`."""
        with sandbox(pin) as box:
            return self._survey(box, self._originals(box), box.series, what_fits)

    def foresee(self, pin: Pin) -> Survey:
        """Judge as `apply --what-fits` would, which starts from the originals."""
        plan = self.survey_unpatched(pin, what_fits=pin != self.target.own_pin())
        return replace(plan, found=self.status(pin, []).found)

    def _originals(self, box: Sandbox) -> Files:
        return self._read(box) | {path: self.original(path) for path in self.ours}

    def _survey_now(self, box: Sandbox, wanted: Sequence[Patch]) -> Survey:
        files = self._read(box)
        if self.record is None:
            files |= dict.fromkeys(self.ours)
        return self._survey(box, files, wanted)

    def _survey(
        self,
        box: Sandbox,
        files: Files,
        wanted: Sequence[Patch],
        what_fits: bool = False,
    ) -> Survey:
        """A module that a patch adds outlives a reinstall. If no record tells of it,
        it is replaced like any other file, and so comes back with `revert`.
        """
        drift = Drift(self.target, box.series) if what_fits else None
        plan = survey(box, box.store(files), wanted, checkout=False, drift=drift)
        blocked = [verdict.patch for verdict in plan.having(State.CONFLICTING)]
        added = {path for patch in blocked for path in patch.added_files}
        if strays := [p for p in added if files.get(p) and p not in self.hashes]:
            start = box.store(files | dict.fromkeys(strays))
            plan = survey(box, start, wanted, checkout=False, drift=drift)
        return plan

    def _read(self, box: Sandbox) -> Files:
        paths = {*box.paths(*box.series, code_only=True), *self.ours}
        return {path: read_file(self.root / path) for path in sorted(paths)}

    def apply(self, pin: Pin, wanted: Sequence[Patch], args: Namespace) -> Outcome:
        if args.signoff:
            raise UsageError(
                f"{self.root} is not a git checkout, so there is no commit to sign: "
                "leave out --signoff"
            )
        with sandbox(pin) as box:
            series, found = box.series, self._survey_now(box, []).found
            earlier = self._earlier(series, found)
            # What is on has its requirements: the tree itself may have met them.
            if not self._is_current(found):
                earlier = closure(series, earlier)
            wanted = [patch for patch in series if patch in (*earlier, *wanted)]
            left_out, fixed = {}, []
            if args.what_fits:
                plan = self._survey(box, self._originals(box), wanted, what_fits=True)
                if plan.nothing_fits:
                    raise self._misfit(box, plan)
                left_out, fixed = plan.reasons, plan.names(State.FIXED)
            out = {*left_out, *fixed}
            wanted = [patch for patch in wanted if patch.name not in out]
            had = [patch.name for patch in wanted if patch.name in found]
            new = [patch.name for patch in wanted if patch.name not in found]
            if self.edited and new:
                raise self._edited_error()
            files = (
                [] if self.edited else self._set(box, wanted, args.dry_run, args.force)
            )
        there = [name for name in (*found, *new) if name not in out]
        names = all_names(patch for patch in series if patch.name in there)
        gone = [name for name in self.recorded if name not in names]
        return Outcome(new, had, files, there, left_out, fixed, taken_off=gone)

    def _earlier(self, series: Sequence[Patch], found: Collection[str]) -> list[Patch]:
        """Return the recorded patches; for an older series, those that replace them.

        A fix that was split off one of them stays on. Such a feature must be asked for.
        """
        names = set(self.recorded)
        heirs = named(series, names & all_names(series))
        heirs = [p for p in series if p in heirs or p.kind == "fix" and p.names & names]
        return [p for p in heirs if p.name in found or not self._is_current(found)]

    def _is_current(self, found: Collection[str]) -> bool:
        return set(self.recorded).issubset(found)

    def revert_only(self, pin: Pin, going: Sequence[Patch], dry_run: bool) -> Outcome:
        """Take some patches off, and leave the rest as they are."""
        if self.edited:
            raise self._edited_error()
        with sandbox(pin) as box:
            now = self._survey_now(box, [])
            series, found = box.series, now.found
            if not self._is_current(found):
                # Naming one recorded patch brings the others, and adds nothing.
                one = [patch.name for patch in self._earlier(series, found)[:1]]
                only = ["--only", *one] if one else ["--fixes"]
                raise Conflict(
                    f"{self.root} has an older series, or a run was cut short: "
                    f"run `{self.target.command('apply', *only)}` first"
                )
            start = box.store(self._originals(box))
            theirs = survey(box, start, [], checkout=False).found
            mine = [p for p in self._earlier(series, found) if p.name not in theirs]
            gone = [patch for patch in mine if patch in going]
            now.refuse_needed(series, gone)
            staying = [patch for patch in mine if patch not in going]
            files = []
            if gone and staying:
                files = self._set(box, staying, dry_run, force=True)
            elif gone:
                files = self.revert(dry_run=dry_run).files
        kept = [p.name for p in going if p.name in found and p not in gone]
        return Outcome([patch.name for patch in gone], kept, files)

    def _set(
        self, box: Sandbox, wanted: Sequence[Patch], dry_run: bool, force: bool
    ) -> list[str]:
        """Make the files the originals plus `wanted`, and return those that change."""
        now, originals = self._read(box), self._originals(box)
        plan = self._survey(box, originals, wanted)
        if not force:
            self._refuse_local_edits(box, plan, originals)
        if plan.having(State.CONFLICTING):
            raise self._misfit(box, plan)
        goal = originals | box.changes(plan.start, plan.end)
        changes = {path: file for path, file in goal.items() if file != now[path]}
        added = plan.names(State.ABSENT)
        # A newer series may give the same files under other names.
        outdated = changes or (self.record and self.record.patches != added)
        if outdated:
            self._require_writable(changes)
        if outdated and not dry_run:
            entries = {}
            for path in sorted({*changes, *self.ours}):
                before = [now[path]] * (path in changes and path in self.ours)
                versions = [sha256(file) for file in (*before, goal[path])]
                entries[path] = Entry(sha256(originals[path]), versions)
            record = Record(box.pin.version, self.version, self.digest, added, entries)
            self._write(changes, record)
        elif not dry_run:
            shutil.rmtree(self.staging, ignore_errors=True)
        return sorted(changes)

    def _misfit(self, box: Sandbox, plan: Survey) -> Misfit:
        first, *_ = plan.having(State.CONFLICTING)
        way_round = f"choose with --only, or {plan.ways_round}"
        if plan.nothing_fits:
            way_round = "choose other patches with --only"
        elif self.record:
            # --skip would not do: the recorded patches come along, whatever it says.
            way_round = "apply the rest with `--what-fits`"
        return Misfit(
            f"{first.patch.name} {first.detail} in {self.root}: reinstall "
            f"vLLM {box.pin.version}, or {way_round}"
        )

    def _refuse_local_edits(self, box: Sandbox, plan: Survey, originals: Files) -> None:
        bare = originals | box.changes(plan.start, plan.bare)
        missing = [v.patch for v in plan.verdicts if v.state is not State.APPLIED]
        for path in box.paths(*missing, code_only=True):
            found = (sha256(originals[path]), sha256(bare[path]))
            if path not in self.ours and self.hashes.get(path, found[0]) not in found:
                raise Conflict(
                    f"{self.root / path} was edited after vLLM was installed: "
                    "reinstall vLLM, or keep the edit and patch on top with --force"
                )
