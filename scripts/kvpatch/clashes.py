"""Find what breaks when a patch's text fits code that it was not written for."""

import ast
import builtins
import collections
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

Sources = Mapping[str, bytes]
"""A tree's modules, by path."""

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BUILT_IN = {
    name
    for module in (builtins, collections)
    for thing in (module, *vars(module).values())
    for name in dir(thing)
}


@dataclass(frozen=True)
class _Names:
    bound: set[str]
    used: set[str]
    definitions: list[str]
    """Functions, classes and methods, as CLASS.NAME, once for each time written."""


def sources_in(root: Path) -> dict[str, bytes]:
    paths = root.glob("vllm/**/*.py")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def clashes(before: Sources, after: Sources) -> list[str]:
    """Name what a change defines twice, uses in vain, or removes while it is used."""
    changed = [path for path in after if after[path] != before.get(path)]
    old = {path: _names(before.get(path, b"")) for path in changed}
    new = {path: _names(after[path]) for path in changed}
    bound = _BUILT_IN.union(*(names.bound for names in new.values()))
    found = []
    for path in changed:
        for name in sorted(_repeated(new[path]) - _repeated(old[path])):
            found.append(f"{path} defines {name} twice")
        for name in sorted(new[path].used - old[path].used - bound):
            if not any(_mentioning(before, name)):
                found.append(f"{path} uses {name}, which this vLLM lacks")
        defined = {name.rpartition(".")[2] for name in old[path].definitions}
        for name in sorted(defined - bound):
            if user := _stranded_user(after, name):
                found.append(f"{path} loses {name}, which {user} uses")
    return found


def _mentioning(sources: Sources, name: str) -> Iterator[str]:
    text = name.encode()
    word = re.compile(rb"\b%s\b" % text)
    return (
        p for p, source in sources.items() if text in source and word.search(source)
    )


def _stranded_user(sources: Sources, name: str) -> str | None:
    modules = {path: _names(sources[path]) for path in _mentioning(sources, name)}
    if any(name in names.bound for names in modules.values()):
        return None
    return next((path for path, names in modules.items() if name in names.used), None)


def _repeated(names: _Names) -> set[str]:
    counts = collections.Counter(names.definitions)
    return {name for name, count in counts.items() if count > 1}


@cache
def _names(source: bytes) -> _Names:
    module = ast.parse(source)
    bound: set[str] = set()
    used: set[str] = set()
    for node in ast.walk(module):
        match node:
            case ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()):
                bound.add(name)
            case ast.Name(name) | ast.Attribute(_, name):
                used.add(name)
            case ast.arg(name) | ast.ClassDef(name):
                bound.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                bound.add(name)
            case ast.ImportFrom(package, aliases) if "vllm" in (package or "vllm"):
                used.update(alias.name for alias in aliases)
                bound.update(alias.asname for alias in aliases if alias.asname)
            case ast.ImportFrom(_, aliases) | ast.Import(aliases):
                bound.update(alias.asname or alias.name for alias in aliases)
    return _Names(bound, used, list(_definitions(module)))


def _definitions(scope: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[str]:
    for node in scope.body:
        if not isinstance(node, _DEFINITIONS):
            continue
        decorators = " ".join(map(ast.unparse, node.decorator_list))
        if not re.search(r"overload|\.(setter|deleter|register)", decorators):
            yield prefix + node.name
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node, f"{prefix}{node.name}.")
