"""A pin's patches, in order, with what their messages say about them."""

import email
import email.policy
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from kvpatch.errors import Exit, KvpatchError
from kvpatch.pins import Pin
from kvpatch.tables import read_rows

NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
UPSTREAM_STATUS = re.compile(r"Pending|Fixed upstream in \d+(\.\d+)+")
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
        trailer = r"^(Severity|Upstream-Status|Requires|Replaces):.*\n?"
        return re.sub(trailer, "", self.body, flags=re.MULTILINE).strip()

    def message_with(self, trailer: str) -> str:
        """Return the message with one more trailer line, which may be empty."""
        last_line = self.body.rpartition("\n")[2]
        gap = "" if re.match(r"\w+(-\w+)*: ", last_line) else "\n"
        return f"{self.message}{gap}{trailer}".strip() + "\n"

    @property
    def upstream_status(self) -> str | None:
        return next(iter(self._trailers("Upstream-Status")), None)

    @property
    def severity(self) -> Severity | None:
        return next(map(Severity, self._trailers("Severity")), None)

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
        """Every name that selects this patch."""
        return {self.name, *self.replaces}

    def _names_in(self, key: str) -> list[str]:
        names = " ".join(self._trailers(key)).replace(",", " ").split()
        return [name_of(name) for name in names]

    def _trailers(self, key: str) -> list[str]:
        return re.findall(rf"^{key}:[ \t]*(.*?)[ \t]*$", self.body, re.MULTILINE)


def name_of(entry: str) -> str:
    """Return the patch name for a line of `series`, or for what a user typed."""
    return entry.removeprefix("./").removesuffix(".patch")


def split_name(message: str) -> tuple[str | None, str]:
    """Return a commit message's Patch-Name, and the message without it."""
    names = _NAME_TRAILER.findall(message)
    return next(iter(names), None), _NAME_TRAILER.sub("", message).strip() + "\n"


def parse_patch(path: Path, data: bytes) -> Patch:
    """Read the message of a `git format-patch` file. The diff is left to git."""
    if data.partition(b"\n")[0].endswith(b"\r"):
        data = data.replace(b"\r\n", b"\n")
    head = re.split(rb"^(?:---\s|diff -|Index: )", data, maxsplit=1, flags=re.M)[0]
    headers, _, body = head.decode(errors="replace").partition("\n\n")
    subject = email.message_from_string(headers, policy=email.policy.default)["Subject"]
    if not subject or head == data:
        raise KvpatchError(
            Exit.BAD_SERIES,
            f"{path} has no subject or no diff: write it with `kvpatch export`",
        )
    patch = Patch(path.stem, path, data, str(subject).strip(), body.strip())
    severities = [severity.value for severity in Severity]
    if unknown := set(patch._trailers("Severity")) - set(severities):
        raise KvpatchError(
            Exit.BAD_SERIES,
            f"{path} has `Severity: {min(unknown)}`: "
            f"write one of {', '.join(severities)}",
        )
    return patch


def read_series(pin: Pin) -> list[Patch]:
    """Return a pin's patches in order. A missing `series` means none."""
    series = pin.folder / "series"
    patches: dict[str, Patch] = {}
    for number, row in read_rows(series):
        name = name_of(row)
        path = pin.folder / f"{name}.patch"
        problem = None
        if not NAME.fullmatch(name) or not path.is_file():
            problem = f"{row!r} is no patch file here: write one file name a line"
        elif name in patches:
            problem = f"{name} is listed twice: remove one"
        else:
            patch = parse_patch(path, path.read_bytes())
            if late := [other for other in patch.requires if other not in patches]:
                problem = f"{name} requires {late[0]}: list that above it"
            patches[name] = patch
        if problem:
            raise KvpatchError(Exit.BAD_SERIES, f"{series}:{number}: {problem}")
    return list(patches.values())


def all_names(series: Iterable[Patch]) -> set[str]:
    return {name for patch in series for name in patch.names}


def named(series: Sequence[Patch], names: Iterable[str]) -> list[Patch]:
    """Return the patches that have or replace these names, in series order."""
    wanted = {name_of(name) for name in names}
    if unknown := sorted(wanted - all_names(series)):
        raise KvpatchError(
            Exit.USAGE,
            f"this series has no patch {unknown[0]!r}: `kvpatch list` gives the names",
        )
    return [patch for patch in series if patch.names & wanted]


def with_requirements(series: Sequence[Patch], names: Iterable[str]) -> list[Patch]:
    """Return the named patches and all that they require, in series order."""
    return closure(series, named(series, names))


def closure(series: Sequence[Patch], patches: Iterable[Patch]) -> list[Patch]:
    """Return the patches and all that they require, in series order."""
    wanted = {patch.name for patch in patches}
    for patch in reversed(series):
        if patch.name in wanted:
            wanted.update(patch.requires)
    return [patch for patch in series if patch.name in wanted]
