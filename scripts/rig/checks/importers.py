"""Finds the upstream test files that a change to some modules can reach."""

import ast
import re
from collections.abc import Collection, Iterator
from pathlib import Path

_STRING = re.compile(r"""["'](vllm(?:\.\w+)+)""")
_IMPORT = re.compile(
    r"^[ \t]*(?:from ([\w.]+) )?import (\([^)]*\)|[^\n]*)", re.MULTILINE
)
# An instance that skips the constructor, or a mock that has the class's shape.
_STUB = re.compile(r"(?:__new__\(|create_autospec\(|spec(?:_set)?=)\s*([\w.]+)")


def reached(tree: Path, changed: Collection[str]) -> list[str]:
    """Return the test files that import, patch or stub what these files define.

    Both are paths in `tree`. A test also reaches what the helpers that it imports do,
    but for `tests/utils.py`, which starts whole servers.
    """
    sources = [path for path in changed if path.endswith(".py")]
    prefixes = tuple(f"{_module(Path(path))}." for path in sources)
    classes = {
        node.name
        for path in sources
        if (tree / path).exists()
        for node in ast.parse((tree / path).read_bytes()).body
        if isinstance(node, ast.ClassDef)
    }
    paths, names, found = {}, {}, set()
    for file in sorted(tree.glob("tests/**/*.py")):
        path, text = file.relative_to(tree), file.read_text(encoding="utf-8")
        module = _module(path)
        paths[module], names[module] = path, set(_names(path, text))
        stubs = {name.rpartition(".")[2] for name in _STUB.findall(text)}
        if stubs & classes or any(
            f"{name}.".startswith(prefixes) for name in names[module]
        ):
            found.add(module)
    while more := {
        module
        for module in names.keys() - found
        if names[module] & found - {"tests.utils", "tests.conftest"}
    }:
        found |= more
    return sorted(str(paths[m]) for m in found if paths[m].name.startswith("test_"))


def _module(path: Path) -> str:
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def _names(path: Path, text: str) -> Iterator[str]:
    """Yield the dotted names that a file imports, or gives in a string."""
    yield from _STRING.findall(text)
    for package, members in _IMPORT.findall(text):
        if dots := len(package) - len(package.lstrip(".")):
            package = ".".join([*path.parts[:-dots], package[dots:]]).rstrip(".")
        yield package
        for member in re.findall(r"[\w.]+", re.sub(r"#.*", "", members)):
            yield f"{package}.{member}".lstrip(".")
