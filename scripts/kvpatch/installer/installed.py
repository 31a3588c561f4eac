"""An install's files, and the originals that kvpatch keeps of them.

The original files and a record go into vllm/.kvpatch before any file changes.
Each file is then, at every moment, either the original or a version that the
record lists. Both `apply` and `revert` start from the originals, so either one
puts right a run that was killed.
"""

import glob
import hashlib
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kvpatch.contents import File, Files, read_file
from kvpatch.errors import Conflict, KvpatchError, note
from kvpatch.installer.record import dump_record, load_record, text
from kvpatch.installer.survey import Outcome
from kvpatch.installer.swap import Swap, prune_folders, require_writable, swapping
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
            path: Entry(_digest(entry["original"]), [*map(_digest, entry["patched"])])
            for path, entry in fields["files"].items()
        }
        if any(not p.startswith("vllm/") or ".." in Path(p).parts for p in files):
            raise ValueError("a path outside vllm/")
        return Record(
            text(fields["pin"]),
            fields["version"],
            fields["install"],
            [*map(text, fields["patches"])],
            files,
        )


def _digest(field: object) -> str | None:
    return None if field is None else text(field)


def sha256(file: File | None) -> str | None:
    return hashlib.sha256(file.data).hexdigest() if file else None


class InstalledFiles:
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
        recorded = self.record.files if self.record else {}
        self._added = [path for path in recorded if recorded[path].original is None]
        self.ours: dict[str, Entry] = {}
        """The files that hold our changes."""
        self.edited: list[str] = []
        if self.record and not self._judge(self.record):
            # An installer leaves behind the files that it doesn't know.
            self.ours = {
                path: entry
                for path, entry in self.ours.items()
                if entry.original is None and path not in self.hashes
            }
            self.record, self.edited = None, []
        self.recorded = self.record.patches if self.record else []
        self.interrupted = self.staging.exists()

    def _judge(self, record: Record) -> bool:
        """Sort the recorded files by content, and say if the record is in force."""
        changed = set()
        for path, entry in record.files.items():
            now = sha256(read_file(self.root / path))
            if self._is_installers(record, path, now):
                continue
            if now in entry.patched:
                self.ours[path] = entry
            elif now != entry.original:
                self.edited.append(path)
            if now != entry.original:
                changed.add(path)
        replaced = {path for path, entry in record.files.items() if entry.original}
        return bool(replaced & changed) or not replaced

    def _is_installers(self, record: Record, path: str, now: str | None) -> bool:
        """Whether a later install put the file there, so that our original is stale."""
        entry, installed = record.files[path], self.hashes.get(path)
        # A wheel that was repacked after `apply` lists the record too.
        if not self.hashes or "vllm/.kvpatch/record.json" in self.hashes:
            return False
        if now in entry.patched:
            return now == installed and record.install != self.digest
        other_build = record.install != self.digest and installed != entry.original
        return now == installed or other_build

    def recorded_pin(self) -> str | None:
        return self.record.pin if self.record else None

    def _write(self, changes: Files, record: Record) -> None:
        with swapping(self.staging) as swap:
            fresh = [path for path in changes if path not in self.ours]
            for path in fresh:
                source = self.root / path
                for stale in self._saved_bytecode(path).values():
                    swap.write(stale, None)
                if source.is_symlink():  # As uv can install them.
                    swap.link(source, self._saved_link(source))
                elif self._saved_link(source).is_symlink():
                    swap.write(self._saved_link(source), None)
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
        paths = sorted({*self.ours, *self.edited})
        originals = {path: self.original(path) for path in paths}
        if paths or self.folder.exists():
            self._require_writable(originals)
        if not dry_run:
            if paths:
                self._restore(originals)
            for path in self._added:
                prune_folders((self.root / path).parent / "__pycache__", self.root)
            # A record that outlives its changes reads as a reinstall, and is harmless.
            for folder in (self.folder, self.staging):
                shutil.rmtree(folder, ignore_errors=True)
        return Outcome(self.recorded, files=paths)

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
                # A link comes back only while its target is still the original.
                link = self._saved_link(dest)
                target = link.is_symlink() and read_file(dest.parent / link.readlink())
                intact = target == originals[path]
                swap.link(link if intact else self._backup(dest), dest)
                for cached, saved in self._saved_bytecode(path).items():
                    swap.link(saved, cached)
            swap.commit()

    def _backup(self, path: Path) -> Path:
        return self.folder / f"originals/{path.relative_to(self.target.package)}.orig"

    def _saved_link(self, path: Path) -> Path:
        return self._backup(path).with_suffix(".link")

    def original(self, path: str) -> File | None:
        entry = (self.record.files if self.record else self.ours)[path]
        if entry.original is None:
            return None
        backup = self._backup(self.root / path)
        file = read_file(backup)
        if sha256(file) != entry.original:
            raise Conflict(f"{backup} is missing or damaged: reinstall vLLM")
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
        return Conflict(
            f"{self.root / self.edited[0]} was edited after `kvpatch apply`: undo the "
            f"edit, or discard it with `{self.target.command('revert', '--force')}`"
            + ("" if self.hashes else f"; if vLLM was replaced, delete {self.folder}")
        )


def _bytecode(source: Path, suffix: str = "") -> list[Path]:
    if source.suffix != ".py":
        return []
    pattern = f"__pycache__/{glob.escape(source.stem)}.*.pyc{suffix}"
    return sorted(source.parent.glob(pattern))
