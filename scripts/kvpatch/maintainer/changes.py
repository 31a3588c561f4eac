"""What a range of commits changes: files, lines and test functions."""

import ast
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property

from kvpatch.git import Git


@dataclass(frozen=True)
class Change:
    git: Git
    old: str
    new: str
    name: str = ""

    def files(self) -> list[str]:
        listing = self.git(
            "diff", "--name-only", "--no-renames", "-z", self.old, self.new
        )
        return [path for path in listing.split("\0") if path]

    def before(self, path: str) -> str:
        """Return the file's old text, empty if it did not exist."""
        return self.git.attempt("show", f"{self.old}:{path}").stdout.decode()

    def after(self, path: str) -> str:
        return self.git.attempt("show", f"{self.new}:{path}").stdout.decode()

    def added_lines(self, path: str) -> set[int]:
        diff = self.git("diff", "--unified=0", self.old, self.new, "--", path)
        hunks = re.findall(r"(?m)^@@ \S+ \+(\d+)(?:,(\d+))? @@", diff)
        return {
            int(first) + offset
            for first, count in hunks
            for offset in range(int(count or 1))
        }

    def tests(self) -> list[str]:
        """Return the ids, without parameters, of the tests added or edited."""
        return [test for test, _, new in self._differing_tests if new]

    def earlier_tests(self) -> list[str]:
        """Return the ids, without parameters, of the tests edited or removed."""
        return [test for test, old, _ in self._differing_tests if old]

    @cached_property
    def _differing_tests(self) -> list[tuple[str, str | None, str | None]]:
        found = []
        for path in self.files():
            if fnmatch(path, "tests/*.py") and "/test_" in path:
                old = _test_functions(ast.parse(self.before(path)), path)
                new = _test_functions(ast.parse(self.after(path)), path)
                found += [(t, old.get(t), new.get(t)) for t in new | old]
        return [(test, old, new) for test, old, new in found if old != new]


def function_of(test: str) -> str:
    """Return a pytest id without its parameters."""
    return test.partition("[")[0]


def _test_functions(scope: ast.Module | ast.ClassDef, prefix: str) -> dict[str, str]:
    """Map each test's id to its code, decorators included, layout aside."""
    functions: dict[str, str] = {}
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            functions |= _test_functions(node, f"{prefix}::{node.name}")
        elif isinstance(
            node, ast.FunctionDef | ast.AsyncFunctionDef
        ) and node.name.startswith("test"):
            functions[f"{prefix}::{node.name}"] = ast.dump(node)
    return functions
