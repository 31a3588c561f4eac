"""What `--what-fits` asks about a tree, besides whether a patch's text fits it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kvpatch.check.run import needless_patches, run_probes, select_probes
from kvpatch.clashes import clashes, sources_in
from kvpatch.contents import Files
from kvpatch.errors import note
from kvpatch.series import Patch
from kvpatch.target import Target


@dataclass
class Drift:
    target: Target
    series: Sequence[Patch]

    def has_upstreams_fix(self, patch: Patch) -> bool:
        return self.target.is_at_least(patch.fixed_in)

    def meets_anyway(self, patch: Patch) -> bool:
        """Whether others require the fix, and its probes find no fault to cure."""
        return patch.name in self._required and patch.name in self._faultless

    def clash(self, before: Files, after: Files) -> str:
        """Say why a change that fits by its text would not run, if it would not."""
        found = clashes(self._sources(before), self._sources(after))
        return f"fits, but then {found[0]}" if found else ""

    def _sources(self, files: Files) -> dict[str, bytes]:
        ours = {
            path: file.data if file else b""
            for path, file in files.items()
            if path.startswith("vllm/") and path.endswith(".py")
        }
        return ours | self._untouched

    @cached_property
    def _untouched(self) -> dict[str, bytes]:
        touched = {path for patch in self.series for path in patch.files}
        sources = sources_in(self.target.root)
        return {path: text for path, text in sources.items() if path not in touched}

    @cached_property
    def _required(self) -> set[str]:
        fixes = {patch.name for patch in self.series if patch.kind == "fix"}
        return {name for patch in self.series for name in patch.requires} & fixes

    @cached_property
    def _faultless(self) -> list[str]:
        probes = [p for p in select_probes(()) if self._required & set(p.patches)]
        if not probes:
            return []
        note("probing for the faults of the fixes that other patches require")
        return needless_patches(run_probes(self.target, probes))
