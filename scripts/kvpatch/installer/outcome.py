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
