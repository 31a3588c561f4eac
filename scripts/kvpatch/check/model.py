"""`check` for one deployment: the faults that it can't reach are set aside."""

import argparse
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from kvpatch.advise import launch
from kvpatch.advise.commands import named_model
from kvpatch.advise.job import Job
from kvpatch.check import commands as prober
from kvpatch.check import reach, scheduler
from kvpatch.check.probes.registry import Kind
from kvpatch.check.run import run_probes, select_probes
from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.report import Report
from kvpatch.target import find_target


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [PATH | MODEL] [options] [-- flags of vllm serve]"
    command.set_defaults(serve_flags=None)
    command.add_argument(
        "--vllm",
        type=Path,
        metavar="PATH",
        help="the PATH, when a MODEL stands in its place: a folder, a config.json or "
        "a name on the hub. Faults that it can't reach with its flags are set aside",
    )
    command.add_argument(
        "--scheduler-cls",
        metavar="MODULE.CLASS",
        help="probe this scheduler, such as a platform plugin's, instead of vLLM's "
        "(default: the one in the flags of vllm serve)",
    )


def _names_a_model(args: argparse.Namespace) -> bool:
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


def check(args: argparse.Namespace) -> Report:
    if not _names_a_model(args):
        args.path = args.path or args.vllm
        return prober.check(args)
    if args.path is None:
        raise KvpatchError(Exit.USAGE, "the flags of vllm serve need a MODEL before --")
    name, args.path = str(args.path), args.vllm
    probes = select_probes(args.only)
    with named_model(name, args.serve_flags or [], "gpu") as model:
        target = find_target(args.path, args.python)
        note(f"building {name} with {target.python}")
        try:
            job = Job(str(target.root), model)
            found = launch.call(target.python, "check.survey.survey", job)
        except KvpatchError as error:
            if error.code is Exit.USAGE:
                raise
            # The model may fail by one of the very faults that the probes find.
            note(f"no fault is set aside: {error}")
            found = {"layout": None, "lacks": []}
    note(f"running {len(probes)} probes with {target.python}")
    args.scheduler_cls = (
        getattr(args, "scheduler_cls", None)
        or found.get("scheduler_cls")  # Which --config may give.
        or scheduler.in_flags(args.serve_flags or [])
    )
    reachable, aside = [], {}
    for finding in run_probes(target, probes, args.timeout, args.scheduler_cls):
        need = reach.missing(finding.probe.name, found["lacks"])
        if need and finding.probe.kind is Kind.FAULT and not finding.as_patched:
            aside[finding.probe.name] = need
        else:
            reachable.append(finding)
    report = prober.check_report(args, target, reachable)

    by_need = defaultdict(list)
    for probe, need in aside.items():
        by_need[need].append(probe)
    title, *rest = report.lines
    layout = found["layout"] or "layout unknown"
    lines = [title, f"Serving {name} ({layout}); faults set aside: {len(aside)}", *rest]
    if aside:
        lines += ["", "Set aside, as this deployment is without"]
        lines += [f"    {need}: {', '.join(names)}" for need, names in by_need.items()]
    fields = {
        "model": name,
        "layout": found["layout"],
        "set_aside": [{"name": n, "needs": need} for n, need in aside.items()],
    }
    return replace(report, lines=lines, fields=report.fields | fields)
