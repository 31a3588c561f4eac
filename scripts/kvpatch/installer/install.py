"""Patch a vLLM that is plain files: an installed wheel or an unpacked sdist.

The original files and a record go into vllm/.kvpatch before any file changes.
Each file is then, at every moment, either the original or a version that the
record lists. Both `apply` and `revert` start from the originals, so either one
puts right a run that was killed.
"""

import glob
import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.installer.outcome import Outcome
from kvpatch.installer.record import dump_record, load_record
from kvpatch.installer.sandbox import File, Files, Sandbox, read_file, sandbox
from kvpatch.installer.survey import State, Survey, survey
from kvpatch.installer.swap import Swap, prune_folders, require_writable, swapping
from kvpatch.pins import Pin
from kvpatch.series import Patch, all_names, closure, named
from kvpatch.target import Target


@dataclass(frozen=True)
class Entry:
    original: str | None
    """The sha256 before any patch; None if a patch adds the file."""
    patched: list[str | None]
    """The sha256 of each version that we may have left, the newest last."""


@dataclass(frozen=True)
class Record:
    pin: str
    version: str | None
    install: str
    """A digest of the installer's file list, which tells two builds apart."""
    patches: list[str]
    files: dict[str, Entry]

    @staticmethod
    def parse(fields: dict[str, Any]) -> "Record":
        files = {
            path: Entry(entry["original"], list(entry["patched"]))
            for path, entry in fields["files"].items()
        }
        if any(not p.startswith("vllm/") or ".." in Path(p).parts for p in files):
            raise ValueError("a path outside vllm/")
        return Record(
            fields["pin"],
            fields["version"],
            fields["install"],
            list(fields["patches"]),
            files,
        )


def _sha256(file: File | None) -> str | None:
    return hashlib.sha256(file.data).hexdigest() if file else None


class Install:
    """One run's view of the files. Create it while holding the target's lock."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.root = target.root
        self.folder = target.package / ".kvpatch"
        self.staging = target.package / ".kvpatch-tmp"
        self.record_path = self.folder / "record.json"
        self.hashes = target.installed_hashes()
        self.version = target.version()
        listing = json.dumps(self.hashes, sort_keys=True)
        self.digest = hashlib.sha256(listing.encode()).hexdigest()

        self.record = load_record(self.record_path, Record.parse)
        entries = self.record.files if self.record else {}
        now = {path: _sha256(read_file(self.root / path)) for path in entries}
        self.ours = {p: e for p, e in entries.items() if now[p] in e.patched}
        """The files that hold our changes."""
        self.edited = [
            p for p, e in entries.items() if now[p] not in (e.original, *e.patched)
        ]
        if self.record and self._was_reinstalled(self.record, now):
            # An installer leaves behind the files that it doesn't know.
            self.ours = {
                path: entry
                for path, entry in self.ours.items()
                if entry.original is None and path not in self.hashes
            }
            self.record, self.edited = None, []
        self.interrupted = self.staging.exists()

    def _was_reinstalled(self, record: Record, now: dict[str, str | None]) -> bool:
        if (record.version, record.install) != (self.version, self.digest):
            return True
        replaced = [(p, e.original) for p, e in record.files.items() if e.original]
        return bool(replaced) and all(now[p] == original for p, original in replaced)

    def recorded_pin(self) -> str | None:
        return self.record.pin if self.record else None

    def status(
        self, pin: Pin, series: Sequence[Patch], wanted: Sequence[Patch]
    ) -> Survey:
        with sandbox(pin, series) as box:
            return self._survey_now(box, wanted)

    def _survey_now(self, box: Sandbox, wanted: Sequence[Patch]) -> Survey:
        files = self._read(box)
        if self.record is None:
            files |= dict.fromkeys(self.ours)
        return survey(box, box.store(files), wanted, checkout=False)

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
    ) -> Outcome:
        with sandbox(pin, series) as box:
            earlier = self.record.patches if self.record else []
            kept = named(series, all_names(series).intersection(earlier))
            wanted = closure(series, [*kept, *wanted])
            had = self._survey_now(box, wanted).names(State.APPLIED)
            if self.edited:
                if len(had) == len(wanted):
                    return Outcome(unchanged=had)
                raise self._edited_error()

            now = self._read(box)
            originals = now | {path: self._original(path) for path in self.ours}
            start = box.store(originals)
            plan = survey(box, start, wanted, checkout=False)
            if not force:
                self._refuse_local_edits(box, plan, start, originals)
            for verdict in plan.having(State.CONFLICTING):
                raise KvpatchError(
                    Exit.CONFLICT,
                    f"{verdict.patch.name} {verdict.detail} in {self.root}: reinstall "
                    f"vLLM {pin.version}, or choose other patches with --only",
                )
            patched = box.changes(start, plan.verdicts[-1].tree)

        goal = originals | patched
        changes = {path: file for path, file in goal.items() if file != now[path]}
        if changes:
            self._require_writable(changes)
        if changes and not dry_run:
            entries = {
                path: Entry(_sha256(originals[path]), [_sha256(goal[path])])
                for path in sorted({*patched, *self.ours})
            }
            for path in changes.keys() & self.ours.keys():
                entry = entries[path]
                versions = [_sha256(now[path]), *entry.patched]
                entries[path] = replace(entry, patched=versions)
            added = plan.names(State.ABSENT)
            self._write(
                changes, Record(pin.version, self.version, self.digest, added, entries)
            )
        elif not dry_run:
            shutil.rmtree(self.staging, ignore_errors=True)
        new = [patch.name for patch in wanted if patch.name not in had]
        return Outcome(new, had, sorted(changes))

    def _refuse_local_edits(
        self, box: Sandbox, plan: Survey, start: str, originals: Files
    ) -> None:
        bare = originals | box.changes(start, plan.bare)
        missing = [v.patch for v in plan.verdicts if v.state is not State.APPLIED]
        for path in box.paths(*missing, code_only=True):
            found = (_sha256(originals[path]), _sha256(bare[path]))
            if path not in self.ours and self.hashes.get(path, found[0]) not in found:
                raise KvpatchError(
                    Exit.CONFLICT,
                    f"{self.root / path} was edited after vLLM was installed: "
                    "reinstall vLLM, or keep the edit and patch on top with --force",
                )

    def _write(self, changes: Files, record: Record) -> None:
        with swapping(self.staging) as swap:
            fresh = [path for path in changes if path not in self.ours]
            for path in fresh:
                source = self.root / path
                for stale in self._saved_bytecode(path).values():
                    swap.write(stale, None)
                for original in (source, *_bytecode(source)):
                    if original.exists():
                        swap.copy(original, self._backup(original))
            swap.write(self.record_path, File(dump_record(asdict(record))))
            for path, file in changes.items():
                self._drop_bytecode(swap, path)
                swap.write(self.root / path, file)
            swap.commit()

    def revert(self, *, dry_run: bool = False, force: bool = False) -> Outcome:
        if self.edited and not force:
            raise self._edited_error()
        if self.record is None and self.record_path.exists():
            note("vLLM holds none of the recorded changes; no old file is put back")
        entries = self.record.files if self.record else self.ours
        paths = sorted({*self.ours, *self.edited})
        originals = {path: self._original(path) for path in paths}
        if paths or self.folder.exists():
            self._require_writable(originals)
        if not dry_run:
            if paths:
                self._restore(originals)
            for path, entry in entries.items():
                if entry.original is None:
                    prune_folders((self.root / path).parent / "__pycache__", self.root)
            # A record that outlives its changes reads as a reinstall, and is harmless.
            for folder in (self.folder, self.staging):
                shutil.rmtree(folder, ignore_errors=True)
        return Outcome(self.record.patches if self.record else [], files=paths)

    def _restore(self, originals: Files) -> None:
        with swapping(self.staging) as swap:
            # Added files go first: the record stays in force while an old file is
            # still patched.
            for path in sorted(originals, key=lambda p: originals[p] is not None):
                dest = self.root / path
                self._drop_bytecode(swap, path)
                if originals[path] is None:
                    swap.write(dest, None)
                    continue
                swap.link(self._backup(dest), dest)
                for cached, saved in self._saved_bytecode(path).items():
                    swap.link(saved, cached)
            swap.commit()

    def _backup(self, path: Path) -> Path:
        return self.folder / f"originals/{path.relative_to(self.target.package)}.orig"

    def _original(self, path: str) -> File | None:
        entry = (self.record.files if self.record else self.ours)[path]
        if entry.original is None:
            return None
        backup = self._backup(self.root / path)
        file = read_file(backup)
        if _sha256(file) != entry.original:
            raise KvpatchError(
                Exit.CONFLICT, f"{backup} is missing or damaged: reinstall vLLM"
            )
        return file

    def _saved_bytecode(self, path: str) -> dict[Path, Path]:
        """Map the places of a source's original bytecode to their backups."""
        source = self.root / path
        saved = _bytecode(self._backup(source).with_suffix(""), ".orig")
        return {source.parent / "__pycache__" / file.stem: file for file in saved}

    def _drop_bytecode(self, swap: Swap, path: str) -> None:
        """Python runs some kinds of bytecode without looking at the source."""
        for cached in _bytecode(self.root / path):
            swap.write(cached, None)

    def _require_writable(self, files: Files) -> None:
        sources = [self.root / path for path in files]
        cached = [file for source in sources for file in _bytecode(source)]
        require_writable([self.staging, self.record_path, *sources, *cached])

    def _edited_error(self) -> KvpatchError:
        return KvpatchError(
            Exit.CONFLICT,
            f"{self.root / self.edited[0]} was edited after `kvpatch apply`: "
            "undo the edit, or discard it with `kvpatch revert --force`",
        )


def _bytecode(source: Path, suffix: str = "") -> list[Path]:
    if source.suffix != ".py":
        return []
    pattern = f"__pycache__/{glob.escape(source.stem)}.*.pyc{suffix}"
    return sorted(source.parent.glob(pattern))
