"""A pin's patches, in order, with what their messages say about them."""

import email
import email.policy
import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from pathlib import Path

from kvpatch.errors import BadSeries, UsageError
from kvpatch.files import content, read_lines, read_text
from kvpatch.pins import Pin, all_pins, pins_by_age, release_number

NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
_START_OF_POLICY = {"spare-block-tier", "resume-points"}
_VALUE = r".*(?:\n[ \t]+\S.*)*"  # As in git, an indented line continues a trailer.
_ROW = re.compile(rf"(?:\./|\.\./(v\d[\w.]*)/)?{NAME.pattern}")
_NAME_TRAILER = re.compile(r"^Patch-Name:[ \t]*(.*?)[ \t]*(?:\n|\Z)", re.MULTILINE)


class Severity(str, Enum):
    """What a user of stock vLLM suffers without the patch, the worst first."""

    WRONG_OUTPUT = "wrong-output"
    CRASH = "crash"
    LOST_HITS = "lost-hits"
    FEATURE = "feature"


@dataclass(frozen=True)
class Patch:
    name: str
    path: Path
    data: bytes
    subject: str
    body: str

    @property
    def message(self) -> str:
        return f"{self.subject}\n\n{self.body}".strip() + "\n"

    @property
    def description(self) -> str:
        """The body without its trailers."""
        trailer = rf"^(Severity|Upstream-Status|Requires|Replaces):{_VALUE}\n?"
        return re.sub(trailer, "", self.body, flags=re.MULTILINE).strip()

    @property
    def title(self) -> str:
        return untagged(self.subject)

    @property
    def files(self) -> list[str]:
        return re.findall(r"(?m)^diff --git a/(.+) b/\1$", self.data.decode())

    @property
    def added_files(self) -> list[str]:
        added = r"(?m)^diff --git a/(.+) b/\1\nnew file mode "
        return re.findall(added, self.data.decode())

    def message_with(self, trailer: str) -> str:
        """Return the message with one more trailer line, which may be empty."""
        gap = "" if re.search(rf"(?m)^\w+(-\w+)*: {_VALUE}\Z", self.body) else "\n"
        return f"{self.message}{gap}{trailer}".strip() + "\n"

    @property
    def blob(self) -> str:
        """The start of the id under which git stores the file."""
        return hashlib.sha1(b"blob %d\0" % len(self.data) + self.data).hexdigest()[:12]

    @property
    def upstream_status(self) -> str | None:
        return next(iter(self._trailers("Upstream-Status")), None)

    @property
    def fixed_in(self) -> str | None:
        """The first release that has upstream's own fix."""
        return (self.upstream_status or "").partition("Fixed upstream in ")[2] or None

    @property
    def severity(self) -> Severity | None:
        return next(map(Severity, self._trailers("Severity")), None)

    def rank(self) -> int:
        """A key that puts the worst severity first."""
        return [*Severity, None].index(self.severity)

    @property
    def kind(self) -> str:
        return "feature" if self.severity is Severity.FEATURE else "fix"

    @property
    def requires(self) -> list[str]:
        return self._names_in("Requires")

    @property
    def replaces(self) -> list[str]:
        """The released patches that were merged into this one, or split to make it."""
        return self._names_in("Replaces")

    @property
    def names(self) -> set[str]:
        """Its own name, and those whose job it took over in whole or in part."""
        return {self.name, *self.replaces}

    def _names_in(self, key: str) -> list[str]:
        names = " ".join(self._trailers(key)).replace(",", " ").split()
        return [name_of(name) for name in names]

    def _trailers(self, key: str) -> list[str]:
        values = re.findall(rf"^{key}:({_VALUE})", self.body, re.MULTILINE)
        return [" ".join(value.split()) for value in values]


def untagged(subject: str) -> str:
    """Drop tags such as [Bugfix], as `git am` does without -k."""
    return re.sub(r"^(\[[^]]*\]\s*)+", "", subject)


def name_of(entry: str) -> str:
    """Return the patch name for a line of `series`, or for what a user typed."""
    return entry.rpartition("/")[2].removesuffix(".patch")


def split_name(message: str) -> tuple[str | None, str]:
    """Return a commit message's Patch-Name, and the message without it."""
    names = _NAME_TRAILER.findall(message)
    return next(iter(names), None), _NAME_TRAILER.sub("", message).strip() + "\n"


@lru_cache(maxsize=1024)
def parse_patch(path: Path, data: bytes) -> Patch:
    """Read the message of a `git format-patch` file. The diff is left to git."""
    head = re.split(rb"^(?:---\s|diff -|Index: )", data, maxsplit=1, flags=re.M)[0]
    headers, _, body = head.decode(errors="replace").partition("\n\n")
    subject = email.message_from_string(headers, policy=email.policy.default)["Subject"]
    if not subject or head == data:
        raise BadSeries(
            f"{path} has no subject or no diff: write it with `kvpatch export`"
        )
    patch = Patch(path.stem, path, data, str(subject).strip(), body.strip())
    severities = [severity.value for severity in Severity]
    if unknown := set(patch._trailers("Severity")) - set(severities):
        raise BadSeries(
            f"{path} has `Severity: {min(unknown)}`: "
            f"write one of {', '.join(severities)}"
        )
    return patch


def read_patch(path: Path) -> Patch | None:
    return parse_patch(path, read_text(path).encode()) if path.is_file() else None


@dataclass(frozen=True)
class Row:
    """A line of `series` that names a patch."""

    number: int
    path: Path
    blob: str | None
    """The text that the release was exported with, for a file in another's folder."""

    def holds(self, patch: Patch | None) -> bool:
        return patch is not None and self.blob in (None, patch.blob)


def series_rows(folder: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(read_lines(folder / "series"), 1):
        if not (entry := content(line)):
            continue
        match = _ROW.fullmatch(entry)
        if not match or match[1] == folder.name:
            raise BadSeries(
                f"{folder / 'series'}:{number}: write one file name a line, with "
                f"../vVERSION/ before another release's, not {entry!r}"
            )
        path = folder.with_name(match[1] or folder.name) / f"{name_of(entry)}.patch"
        blob = re.search(r"# blob ([0-9a-f]{12})", line) if match[1] else None
        rows.append(Row(number, path, blob[1] if blob else None))
    return rows


def read_series(pin: Pin) -> list[Patch]:
    """Return a pin's patches in order. A missing `series` means none."""
    patches: dict[str, Patch] = {}
    for row in series_rows(pin.folder):
        patch = read_patch(row.path)
        if row.blob and not row.holds(patch):
            owner = row.path.parent.name.removeprefix("v")
            problem = (
                f"{row.path} has changed under this release: get its old text back "
                f"with `kvpatch import --pin {owner} && kvpatch export --pin {owner}`"
            )
        elif patch is None:
            problem = f"there is no file {row.path}: remove the line, or mend the name"
        elif patch.name in patches:
            problem = f"{patch.name} is listed twice: remove one"
        elif late := [other for other in patch.requires if other not in patches]:
            problem = f"{patch.name} requires {late[0]}: list that above it"
        else:
            patches[patch.name] = patch
            continue
        raise BadSeries(f"{pin.folder / 'series'}:{row.number}: {problem}")
    return list(patches.values())


def require_series(pin: Pin) -> list[Patch]:
    if series := read_series(pin):
        return series
    raise BadSeries(
        f"{pin.folder / 'series'} lists no patch: use another --pin, "
        "or `kvpatch export` this one"
    )


def all_names(series: Iterable[Patch]) -> set[str]:
    return {name for patch in series for name in patch.names}


def fixed_upstream(pin: Pin) -> dict[str, str]:
    """Return the names that a series lacks since vLLM has the fix, and since when."""
    releases = {
        name: patch.fixed_in
        for other in pins_by_age()
        for patch in read_series(other)
        for name in patch.names
    }
    own, number = all_names(read_series(pin)), release_number(pin.version)
    return {
        name: release
        for name, release in releases.items()
        if release and release_number(release) <= number and name not in own
    }


def named(series: Sequence[Patch], names: Iterable[str]) -> list[Patch]:
    """Return the patches of these names, in series order.

    A name that no patch has any more stands for those that replace it.
    """
    wanted = {name_of(name) for name in names}
    if unknown := sorted(wanted - all_names(series)):
        having = [p for p in all_pins() if unknown[0] in all_names(read_series(p))]
        advice = "`kvpatch list` gives the names"
        if having:
            advice = f"install vLLM {' or '.join(p.version for p in having)} to get it"
        raise UsageError(f"this series has no patch {unknown[0]!r}: {advice}")
    gone = wanted - {patch.name for patch in series}
    return [p for p in series if p.name in wanted or gone.intersection(p.replaces)]


def layers(series: Sequence[Patch]) -> dict[str, list[Patch]]:
    """Split a series into the layers that it has, in order."""
    found: dict[str, list[Patch]] = {}
    layer = "Fixes"
    for patch in series:
        if patch.names & _START_OF_POLICY:
            layer = "The resume policy"
        elif layer == "Fixes" and patch.kind == "feature":
            layer = "Fine hits"
        found.setdefault(layer, []).append(patch)
    return found


def closure(series: Sequence[Patch], patches: Iterable[Patch]) -> list[Patch]:
    """Return the patches and all that they require, in series order."""
    wanted = {patch.name for patch in patches}
    for patch in reversed(series):
        if patch.name in wanted:
            wanted.update(patch.requires)
    return [patch for patch in series if patch.name in wanted]


def dependents(series: Sequence[Patch], names: Iterable[str]) -> list[Patch]:
    """Return the patches of these names and all that require them, in series order."""
    found = set(names)
    for patch in series:
        if found.intersection(patch.requires):
            found.add(patch.name)
    return [patch for patch in series if patch.name in found]
