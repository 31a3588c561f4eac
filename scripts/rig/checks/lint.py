"""Our linters on our code, and upstream's on the lines that patches add."""

import difflib
import importlib.resources
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from kvpatch.clashes import clashes, sources_in
from kvpatch.files import cache_dir, cached
from kvpatch.git import Git
from kvpatch.maintainer.changes import Change
from kvpatch.maintainer.work import export_series
from kvpatch.pins import Pin
from kvpatch.series import split_name
from kvpatch.stock import STOCK
from rig.checks.jobs import Result
from rig.paths import ROOT


def check_ours() -> Result:
    from kvpatch.maintainer import catalog  # It needs more than a bare Python.

    result = Result()
    is_current = catalog.page() == catalog.page_path().read_text()
    result.check(is_current, "docs/patches.md is stale: run `kvpatch catalog`")
    for args in (
        ["ruff", "check", "--output-format=concise", "."],
        ["ruff", "format", "--check", "--output-format=concise", "."],
        ["mypy"],
    ):
        run = _tool(ROOT, *args)
        lines = (run.stdout + run.stderr).splitlines()
        result.check(run.returncode == 0, "\n    ".join([f"{args[0]}:", *lines[-20:]]))
    return result


def check_series(pin: Pin, tree: Path) -> Result:
    result = Result()
    stale = [path.name for path in export_series(pin, check=True)]
    result.check(not stale, f"`kvpatch export` would change {', '.join(stale)}")
    git = Git(tree)
    for commit in git("rev-list", "--reverse", f"{STOCK}..HEAD").split():
        name = split_name(git("log", "-1", "--format=%B", commit))[0]
        change = Change(git, f"{commit}^", commit)
        problems = [
            problem
            for path in _python_files(change)
            for problem in _ruff_check(change, path) + _ruff_format(change, path)
        ]
        result.check(not problems, f"{name}: " + "\n    ".join(problems))
    whole = Change(git, STOCK, "HEAD")
    patched = sources_in(tree)
    edited = {
        path: whole.before(path).encode() for path in whole.files() if path in patched
    }
    problems = clashes(patched | edited, patched)
    result.check(not problems, "names: " + "\n    ".join(problems))
    problems = _mypy(pin, whole)
    result.check(not problems, "mypy: " + "\n    ".join(problems))
    return result


def _python_files(change: Change) -> list[str]:
    return [p for p in change.files() if p.endswith(".py") and change.after(p)]


def _tool(
    cwd: Path, program: str, *args: str, stdin: str = "", **env: str
) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        [Path(sys.executable).with_name(program), *args],
        cwd=cwd,
        env={**os.environ, **env},
        input=stdin,
        capture_output=True,
        text=True,
    )


def _ruff(change: Change, path: str, source: str, *args: str) -> str:
    """Run ruff on `source` with the settings that the tree has for `path`."""
    options = ("--no-cache", f"--stdin-filename={path}")
    run = _tool(change.git.cwd, "ruff", *args, *options, stdin=source)
    if run.returncode:
        raise RuntimeError(f"ruff {args[0]} failed on {path}: {run.stderr}")
    return run.stdout


def _ruff_check(change: Change, path: str) -> list[str]:
    """Return the findings that the change brings, such as an import left unused."""
    args = ("check", "--output-format=json", "--exit-zero", "--no-fix")
    if not (new := json.loads(_ruff(change, path, change.after(path), *args))):
        return []
    old = json.loads(_ruff(change, path, change.before(path), *args))
    known = Counter(finding["message"] for finding in old)
    problems = []
    for finding in new:
        known[finding["message"]] -= 1
        if known[finding["message"]] < 0:
            place = f"{path}:{finding['location']['row']}"
            problems.append(f"{place}: {finding['code']} {finding['message']}")
    return problems


def _ruff_format(change: Change, path: str) -> list[str]:
    source = change.after(path)
    formatted = _ruff(change, path, source, "format")
    if formatted == source:
        return []
    added = change.added_lines(path)
    matcher = difflib.SequenceMatcher(None, source.split("\n"), formatted.split("\n"))
    return [
        f"{path}:{first + 1}: ruff format would change this"
        for kind, first, end, _, _ in matcher.get_opcodes()
        # The lines on both sides count too: the fault may be a missing line.
        if kind != "equal" and added.intersection(range(first, end + 2))
    ]


def _mypy(pin: Pin, change: Change) -> list[str]:
    tree = change.git.cwd
    files = [p for p in _python_files(change) if p.startswith(("vllm/", "tests/"))]
    groups = {"silent": files}
    if (tree / "tools/pre_commit/mypy.py").exists():  # It skips tests' imports.
        groups = {
            "silent": [path for path in files if path.startswith("vllm/")],
            "skip": [path for path in files if path.startswith("tests/")],
        }
    added = {path: change.added_lines(path) for path in files}
    problems = []
    for follow, group in groups.items():
        if not group:
            continue
        run = _tool(
            tree,
            *("mypy", "--no-site-packages", f"--follow-imports={follow}", *group),
            f"--cache-dir={cache_dir() / 'mypy' / f'{pin.version}-{follow}'}",
            MYPYPATH=str(_hook_packages()),
        )
        print(run.stdout, run.stderr)
        if run.returncode not in (0, 1) or "source file" not in run.stdout:
            problems.append(f"did not finish: {(run.stdout + run.stderr)[-300:]}")
        for error in re.finditer(r"(?m)^(\S+?):(\d+): error: .*", run.stdout):
            if int(error[2]) in added.get(error[1], ()):
                problems.append(error[0])
    return problems


def _hook_packages() -> Path:
    """Return a folder with pydantic alone, as in upstream's pre-commit hook."""
    names = "pydantic", "pydantic_core"
    packages = {name: str(importlib.resources.files(name)) for name in names}

    def write(folder: Path) -> None:
        folder.mkdir()
        for name, place in packages.items():
            (folder / name).symlink_to(place)

    return cached("mypy", "packages", packages, write)
