"""Patch a vLLM that is plain files: an installed wheel or an unpacked sdist."""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace

from kvpatch.errors import Exit, KvpatchError
from kvpatch.installer.installed import Entry, InstalledFiles, Record, sha256
from kvpatch.installer.outcome import Outcome
from kvpatch.installer.sandbox import Files, Sandbox, read_file, sandbox
from kvpatch.installer.survey import State, Survey, _Misfit, refuse_needed, survey
from kvpatch.pins import Pin
from kvpatch.series import Patch, all_names, closure, named


class Install(InstalledFiles):
    """Works out which files the patches give. Create it under the target's lock."""

    def status(
        self, pin: Pin, series: Sequence[Patch], wanted: Sequence[Patch]
    ) -> Survey:
        with sandbox(pin, series) as box:
            return self._survey_now(box, wanted)

    def _survey_unpatched(self, pin: Pin, series: Sequence[Patch]) -> Survey:
        """Judge the series on the files as they were before any `apply`."""
        with sandbox(pin, series) as box:
            return self._survey(box, self._originals(box), series)[1]

    def _foresee(self, pin: Pin, series: Sequence[Patch]) -> Survey:
        """Judge as `apply --what-fits` would, which starts from the originals."""
        found = self.status(pin, series, []).found
        return replace(self._survey_unpatched(pin, series), found=found)

    def _originals(self, box: Sandbox) -> Files:
        return self._read(box) | {path: self._original(path) for path in self.ours}

    def _survey_now(self, box: Sandbox, wanted: Sequence[Patch]) -> Survey:
        files = self._read(box)
        if self.record is None:
            files |= dict.fromkeys(self.ours)
        return self._survey(box, files, wanted)[1]

    def _survey(
        self, box: Sandbox, files: Files, wanted: Sequence[Patch]
    ) -> tuple[str, Survey]:
        """Return the tree to start from, and the survey of it.

        A module that a patch adds outlives a reinstall. If no record tells of it,
        it is replaced like any other file, and so comes back with `revert`.
        """
        start = box.store(files)
        plan = survey(box, start, wanted, checkout=False)
        blocked = [verdict.patch for verdict in plan.having(State.CONFLICTING)]
        added = {path for patch in blocked for path in box.added_by(patch)}
        if strays := [p for p in added if files.get(p) and p not in self.hashes]:
            start = box.store(files | dict.fromkeys(strays))
            plan = survey(box, start, wanted, checkout=False)
        return start, plan

    def _read(self, box: Sandbox) -> Files:
        paths = {*box.paths(*box.series, code_only=True), *self.ours}
        return {path: read_file(self.root / path) for path in sorted(paths)}

    def apply(
        self,
        pin: Pin,
        series: Sequence[Patch],
        wanted: Sequence[Patch],
        *,
        dry_run: bool = False,
        force: bool = False,
        what_fits: bool = False,
    ) -> Outcome:
        with sandbox(pin, series) as box:
            found = self._survey_now(box, series).found
            wanted = closure(series, [*self._earlier(series, found), *wanted])
            left_out = {}
            if what_fits:
                plan = self._survey(box, self._originals(box), wanted)[1]
                if not plan._nothing_fits:
                    misfits = plan.having(State.CONFLICTING)
                    left_out = {v.patch.name: v.detail for v in misfits}
            wanted = [patch for patch in wanted if patch.name not in left_out]
            had = [patch.name for patch in wanted if patch.name in found]
            new = [patch.name for patch in wanted if patch.name not in found]
            if self.edited and new:
                raise self._edited_error()
            files = [] if self.edited else self._set(box, wanted, dry_run, force)
        there = [name for name in (*found, *new) if name not in left_out]
        names = all_names(patch for patch in series if patch.name in there)
        gone = [
            n for n in (self.record.patches if self.record else ()) if n not in names
        ]
        return Outcome(new, had, files, there, left_out, taken_off=gone)

    def _earlier(self, series: Sequence[Patch], found: Collection[str]) -> list[Patch]:
        """Return the recorded patches; for an older series, those that replace them.

        A fix that was split off one of them stays on. Such a feature must be asked for.
        """
        names = set(self.record.patches if self.record else ())
        heirs = named(series, names & all_names(series))
        heirs = [p for p in series if p in heirs or p.kind == "fix" and p.names & names]
        current = names.issubset(found)
        return [patch for patch in heirs if patch.name in found or not current]

    def revert_only(
        self,
        pin: Pin,
        series: Sequence[Patch],
        going: Sequence[Patch],
        *,
        dry_run: bool = False,
    ) -> Outcome:
        """Take some patches off, and leave the rest as they are."""
        if self.edited:
            raise self._edited_error()
        with sandbox(pin, series) as box:
            found = self._survey_now(box, series).found
            if self.record and not set(self.record.patches).issubset(found):
                # Naming one recorded patch brings the others, and adds nothing.
                one = [patch.name for patch in self._earlier(series, found)[:1]]
                only = ["--only", *one] if one else ["--fixes"]
                raise KvpatchError(
                    Exit.CONFLICT,
                    f"{self.root} has an older series, or a run was cut short: "
                    f"run `{self.target._command('apply', *only)}` first",
                )
            start = box.store(self._originals(box))
            theirs = survey(box, start, [], checkout=False).found
            mine = [p for p in self._earlier(series, found) if p.name not in theirs]
            gone = [patch for patch in mine if patch in going]
            refuse_needed(series, found, gone)
            staying = closure(series, [patch for patch in mine if patch not in going])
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
        start, plan = self._survey(box, originals, wanted)
        if not force:
            self._refuse_local_edits(box, plan, start, originals)
        for verdict in plan.having(State.CONFLICTING):
            raise _Misfit(
                Exit.CONFLICT,
                f"{verdict.patch.name} {verdict.detail} in {self.root}: reinstall "
                f"vLLM {box.pin.version}, or {self._way_round(plan)}",
            )
        goal = originals | box.changes(start, plan.verdicts[-1].tree)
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

    def _way_round(self, plan: Survey) -> str:
        if self.record and not plan._nothing_fits:
            # --skip would not do: the recorded patches come along, whatever it says.
            return "apply the rest with `--what-fits`"
        if plan._nothing_fits:
            return "choose other patches with --only"
        return f"choose with --only, or {plan._ways_round}"

    def _refuse_local_edits(
        self, box: Sandbox, plan: Survey, start: str, originals: Files
    ) -> None:
        bare = originals | box.changes(start, plan.bare)
        missing = [v.patch for v in plan.verdicts if v.state is not State.APPLIED]
        for path in box.paths(*missing, code_only=True):
            found = (sha256(originals[path]), sha256(bare[path]))
            if path not in self.ours and self.hashes.get(path, found[0]) not in found:
                raise KvpatchError(
                    Exit.CONFLICT,
                    f"{self.root / path} was edited after vLLM was installed: "
                    "reinstall vLLM, or keep the edit and patch on top with --force",
                )
