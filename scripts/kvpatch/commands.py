"""Every command: a function from the parsed arguments to a report."""

from kvpatch.installer.commands import apply, list_patches, revert, status
from kvpatch.maintainer.commands import backport, export, fetch, import_, rebase
from kvpatch.prober.commands import check
from kvpatch.report import Report

__all__ = [
    "Report",
    "apply",
    "backport",
    "check",
    "export",
    "fetch",
    "import_",
    "list_patches",
    "rebase",
    "revert",
    "status",
]
