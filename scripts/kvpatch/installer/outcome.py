"""What `apply` and `revert` report."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Outcome:
    changed: list[str] = field(default_factory=list)
    """The patches that this run applied, or reverted."""
    unchanged: list[str] = field(default_factory=list)
    """The patches that were applied before, and still are."""
    files: list[str] = field(default_factory=list)
    """The files that this run replaced, added or removed."""
    in_place: list[str] = field(default_factory=list)
    """After `apply`: every patch of the series that the tree has, asked for or not."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each patch that was asked for, and doesn't fit, doesn't."""
    fixed_upstream: list[str] = field(default_factory=list)
    """The fixes that were left out because the tree has upstream's."""
    files_left_out: list[str] = field(default_factory=list)
    """The tests and docs that a checkout did not take."""
    taken_off: list[str] = field(default_factory=list)
    """The recorded patches of another series that nothing now stands in for."""
