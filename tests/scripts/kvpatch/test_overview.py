"""vllm/, tests/v1/ and the READMEs, which `export` writes from the main pin."""

import re
import subprocess
import sys

import pytest
from tiny_vllm import ROOT, commit, write

from kvpatch.check.probes.registry import Kind, Probe, Result
from kvpatch.check.run import Finding
from kvpatch.errors import Exit
from kvpatch.maintainer import catalog

HEADER = "# SPDX-License-Identifier: Apache-2.0\n"
ADDED = {"vllm/new.py": HEADER, "tests/v1/core/test_new.py": HEADER}


@pytest.fixture
def project(kvpatch, home):
    kvpatch("import")
    message = "Add\n\nSeverity: feature\nPatch-Name: resume-points"
    commit(home / "project/.work/v1.0.0", message, ADDED)
    assert kvpatch("export").code == Exit.OK
    return home / "project"


def copies(project):
    files = [*project.glob("vllm/**/*.py"), *project.glob("tests/**/*.py")]
    return {str(path.relative_to(project)) for path in files}


def test_only_what_the_series_adds_is_copied(project):
    assert copies(project) == {*ADDED, "vllm/fine/__init__.py"}


def test_the_readmes_lead_to_the_patches(project, patches):
    edited = (project / "vllm/README.md").read_text().partition("series edits")[2]
    (row,) = re.findall(r"`core.py`.*", edited)
    assert re.findall(r"\[(.*?)\]", row) == ["fix-core", "feature"]
    assert all((project / "vllm" / p).exists() for p in re.findall(r"\((.*?)\)", row))
    listing = (project / "patches/README.md").read_text()
    assert re.search(
        r"(?s)# Fine hits.*\[feature\].*# The resume policy.*\[res", listing
    )
    assert (patches / "series").read_text().splitlines() == [
        *("### Fixes", "fix-core.patch", "fix-pool.patch"),
        *("### Fine hits", "feature.patch"),
        *("### The resume policy", "resume-points.patch"),
    ]


@pytest.mark.parametrize(
    "path", [*ADDED, "vllm/stray.py", "vllm/README.md", "patches/README.md"]
)
def test_check_catches_drift_and_export_undoes_it(kvpatch, project, path):
    write(project, {path: f"{HEADER}edited = True\n"})
    run = kvpatch("export", "--check")
    assert (run.code, run.out) == (Exit.DIFFERS, f"{project / path}\n")
    kvpatch("export")
    assert kvpatch("export", "--check").code == Exit.OK
    assert copies(project) == {*ADDED, "vllm/fine/__init__.py"}


def test_a_module_of_somebody_s_own_is_never_deleted(kvpatch, project):
    write(project, {"tests/v1/test_mine.py": "mine = True\n"})
    kvpatch("export")
    assert "tests/v1/test_mine.py" in copies(project)


def test_the_catalog_has_each_patch_and_keeps_what_was_probed(
    kvpatch, home, patches, monkeypatch
):
    (home / "project/docs").mkdir()
    path = patches / "fix-core.patch"
    path.write_text(path.read_text().replace("Why.", "A | reads\njunk. The cause."))
    probe = Probe("stall", Kind.FAULT, "It hangs.", (), None)
    monkeypatch.setattr(catalog, "select_probes", lambda names: [probe])
    found = [Finding(probe, Result.PRESENT, "")]
    monkeypatch.setattr(catalog, "run_probes", lambda *args: found)
    assert kvpatch("catalog", "--probe").code == kvpatch("catalog").code == Exit.OK
    _, wrong, crashes, features, names, staying = (
        catalog.page_path().read_text().split("\n## ")
    )
    assert "fix-core.patch) | A \\| reads junk. | Mend the core | 1.0.0 |" in wrong
    assert "| 1.0.0; fixed upstream in 1.1.0 |" in crashes and "[feature]" in features
    assert re.search(r"`old-both` \| Selects \[fix-pool.*\[feature", names)
    assert "| `stall` | It hangs. | 1.0.0 |" in staying


@pytest.mark.parametrize("how", ["wheel", "path file", "editable"])
def test_the_projects_vllm_folder_hides_no_installed_vllm(env, home, how):
    _, python, site = env
    source = site if how == "wheel" else home / "source"
    write(source, {"vllm/__init__.py": "print(__file__)", "vllm/v1/__init__.py": ""})
    if how == "path file":
        write(site, {"vllm.pth": f"{source}\n"})
    if how == "editable":  # As vLLM's is made, which gives an import hook.
        write(source, {"docs/conf.py": "", "setup.py": SETUP})
        build = "from setuptools import build_meta; build_meta.build_editable('.')"
        subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
        (wheel,) = source.glob("*.whl")
        subprocess.run([python, "-m", "zipfile", "-e", wheel, site], check=True)
    assert not (ROOT / "vllm/__init__.py").exists()
    imported = subprocess.check_output([python, "-Bc", "import vllm.v1"], cwd=ROOT)
    assert imported.decode().strip() == str(source / "vllm/__init__.py")


SETUP = "import setuptools; setuptools.setup(name='vllm', packages=['vllm', 'vllm.v1'])"
