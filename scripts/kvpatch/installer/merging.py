"""What a three-way merge of a patch needs: the files that it was made against."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kvpatch.fetch import cached_sdist
from kvpatch.git import Git
from kvpatch.pins import Pin
from kvpatch.series import Patch
from kvpatch.stock import STOCK, commit_series, stock_repo


@dataclass
class Merging:
    """A fork's history usually holds the release's files. A shallow clone's may not,
    and a shared patch has another release's ids. Then the sdist gives the base.
    """

    git: Git
    pin: Pin
    series: Sequence[Patch]

    @property
    def needs_download(self) -> bool:
        return not (cached_sdist(self.pin.version).exists() or self._replays)

    @cached_property
    def patches(self) -> dict[str, Patch]:
        """Each patch, with ids of files that are stored in `git`."""
        if self._replays:
            return {patch.name: patch for patch in self.series}
        stock = stock_repo(self.pin)
        with self.git.path("objects/info/alternates").open("ab") as alternates:
            alternates.write(os.fsencode(stock / "objects") + b"\n")
        tip = commit_series(self.git, self.series, Git(stock)("rev-parse", STOCK))
        patches = {}
        for depth, patch in enumerate(reversed(self.series)):
            diff = self.git.raw(
                *("diff-tree", "--patch", "--binary", "--full-index", "--no-commit-id"),
                f"{tip}~{depth}",
            )
            head = patch.data.partition(b"\ndiff --git ")[0]
            patches[patch.name] = replace(patch, data=head + b"\n" + diff)
        return patches

    def mailbox(self, patches: Sequence[Patch]) -> bytes:
        return b"".join(self.patches[patch.name].data for patch in patches)

    def bases(self, patches: Sequence[Patch]) -> bytes:
        """Return a pack of the files that `git am -3` needs for the patches."""
        old_id = rb"(?m)^index (?!0{40})([0-9a-f]{40})\.\."
        ids = b"".join(
            blob + b"\n" for blob in re.findall(old_id, self.mailbox(patches))
        )
        return self.git.raw("pack-objects", "--quiet", "--stdout", stdin=ids)

    @cached_property
    def _replays(self) -> bool:
        index = self.git.path("ancestor-index")
        git = self.git.with_env(GIT_INDEX_FILE=str(index))
        for patch in self.series:
            for step in (f"--build-fake-ancestor={index}", "--cached"):
                if git.attempt("apply", step, stdin=patch.data).returncode:
                    return False
        return True
