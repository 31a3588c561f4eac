"""The deployment that `check MODEL` is asked about."""

import re
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from kvpatch.advise.commands import answers
from kvpatch.advise.job import Job, Model
from kvpatch.check.probes.registry import Probe
from kvpatch.errors import KvpatchError, UsageError, note
from kvpatch.target import Target


@dataclass(frozen=True)
class Served:
    name: str
    scheduler_cls: str | None = None
    layout: str | None = None
    met: list[str] | None = None
    """The needs that it meets. Like the layout, unknown if it can't be built."""

    def missing(self, probe: Probe) -> str | None:
        """Return something that the probe needs and the deployment lacks."""
        if self.met is None:
            return None
        return next((need for need in probe.needs if need not in self.met), None)


def is_named(args: Namespace) -> bool:
    path: Path | None = args.path
    if args.serve_flags is not None or (path and args.vllm):
        return True
    if path is None:
        return False
    if path.exists():
        is_folder = (path / "config.json").is_file() and not (path / "vllm").is_dir()
        return is_folder or path.suffix == ".json"
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(path))
    return bool(is_hub_name) and not path.parent.exists()


def build(name: str, model: Model, target: Target) -> Served:
    job = Job(str(target.root), model)
    try:
        (found,) = answers(target.python, "kvpatch.check.reach:survey", job)
    except UsageError:
        raise
    except KvpatchError as error:
        # The model may fail by one of the very faults that the probes find.
        note(f"no fault is set aside: {error}")
        return Served(name)
    return Served(name, **found)
