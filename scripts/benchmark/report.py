"""A run's figures as Markdown tables, as JSON, and in the docs."""

import json
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kvpatch.files import replace_file
from kvpatch.report import markdown


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    """The first two columns hold words, and the rest figures."""

    def markdown(self) -> str:
        if not self.rows:
            return self.caption
        lines = markdown(self.header, self.rows, labels=2)
        return "\n".join([self.caption, "", *lines])


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    cpu = model[1] if model else platform.machine()
    return f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}"


def write(folder: Path, results: dict[str, Any], tables: Sequence[Table]) -> None:
    data = json.dumps(results, indent=1, default=asdict)
    replace_file(folder / "results.json", f"{data}\n".encode())
    text = "\n\n".join(table.markdown() for table in tables)
    replace_file(folder / "results.md", f"{text}\n".encode())


def with_tables(page: str, version: str, tables: Sequence[Table]) -> str:
    """Put each table between its `<!-- VERSION NAME -->` and `<!-- end -->`."""
    for table in tables:
        before, start, rest = page.partition(f"<!-- {version} {table.name} -->\n")
        if start:
            _, end, after = rest.partition("<!-- end -->")
            if not end:
                raise ValueError(f"{start.strip()} has no <!-- end -->")
            page = f"{before}{start}{table.markdown()}\n{end}{after}"
    return page
