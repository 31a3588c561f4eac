"""--what-fits on a tree that has upstream's fixes, or that a patch would break."""

import pytest
from tiny_vllm import STOCK, code, commit, git, holds, install, lines

from kvpatch.check.probes.registry import Kind, Probe, Result
from kvpatch.check.run import Finding
from kvpatch.clashes import clashes
from kvpatch.errors import Exit
from kvpatch.installer import drift

UPSTREAMS_FIX = {"vllm/pool.py": lines("b", b10=9)}
APPLY = ("apply", "--pin", "1.0.0", "--what-fits", "--json")


@pytest.fixture(params=["site", "fork"])
def tree(request, home, patches):
    """`feature` requires `fix-pool`, which upstream fixed in 1.1.0."""
    path = patches / "feature.patch"
    text = path.read_text().replace("Requires: ", "Requires: fix-pool, ")
    path.write_text(text.replace("old-both", "swa-fine-hits"))

    def make(version, files=UPSTREAMS_FIX):
        if request.param == "site":
            return install(home / "site", STOCK | files, version)
        commit(home / "fork", "Upstream", files)
        git(home / "fork", "tag", f"v{version}")
        return home / "fork"

    return make


def test_a_requirement_that_the_release_has_fixed_is_met(kvpatch, tree):
    root = tree("1.1.0")
    report = kvpatch(*APPLY, root).json
    assert report["applied"] == ["fix-core", "feature"]
    assert (report["fixed_upstream"], report["left_out"]) == (["fix-pool"], [])
    again = kvpatch(*APPLY[:-1], root).out
    assert "0 files changed" in again
    assert "--prefix-match-unit" in again and "kvpatch advise" not in again
    assert kvpatch("revert", root, "--only", "feature").code == Exit.OK
    assert kvpatch("revert", root).code == Exit.OK
    assert holds(root, UPSTREAMS_FIX | {"vllm/core.py": STOCK["vllm/core.py"]})


@pytest.mark.parametrize("result", Result)
def test_before_that_release_only_its_probes_can_say_so(
    kvpatch, tree, monkeypatch, result
):
    probe = Probe("pool", Kind.FAULT, "", ("fix-pool",), None)
    monkeypatch.setattr(drift, "select_probes", lambda names: [probe])
    monkeypatch.setattr(drift, "run_probes", lambda *_: [Finding(probe, result, "")])
    root = tree("1.1.0.dev3")
    out = kvpatch(*APPLY[:-1], root).out
    met = result is Result.ABSENT
    assert (root / "vllm/fine").exists() == ("--prefix-match-unit" in out) == met


def test_a_patch_that_needs_a_name_of_the_unneeded_fix_stays_out(
    kvpatch, tree, patches
):
    path = patches / "feature.patch"
    path.write_text(path.read_text().replace("FINE = True", "FINE = pool.awaits_step"))
    root = tree("1.1.0", UPSTREAMS_FIX | {"vllm/other.py": "pool = 0\n"})
    (left_out,) = kvpatch(*APPLY, root).json["left_out"]
    assert left_out["name"] == "feature" and "awaits_step" in left_out["detail"]
    assert holds(root, code(UPSTREAMS_FIX)) and not (root / "vllm/fine").exists()


GUARD = "class Window:\n    def cache(self): return self.guard\n"
CALLER = {"vllm/user.py": b"def use(window): return window.cache()\n"}


@pytest.mark.parametrize(
    "after, found",
    [
        (GUARD + "    def cache(self): pass\n", "defines Window.cache twice"),
        (GUARD + "    def more(self): return self.gone\n", "uses gone, which"),
        ("from vllm.user import gone\n" + GUARD, "uses gone, which"),
        (GUARD.replace("cache", "keep"), "loses cache, which vllm/user.py uses"),
        (GUARD + "    @cache.setter\n    def cache(self, new): new.popleft()\n", None),
        (
            "import heapq\n" + GUARD + "    def more(self): self.more(heapq, use)\n",
            None,
        ),
    ],
)
def test_clashes(after, found):
    before = CALLER | {"vllm/core.py": GUARD.encode()}
    findings = clashes(before, before | {"vllm/core.py": after.encode()})
    assert [found in finding for finding in findings] == [True] * bool(found)
