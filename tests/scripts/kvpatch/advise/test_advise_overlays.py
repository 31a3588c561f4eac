"""Both sides come from an install, whichever patches it holds."""

import importlib.util

import pytest
from tiny_vllm import NAMES, PATCHED, STOCK, code, snapshot

from kvpatch.advise.overlays import stock_and_patched
from kvpatch.side import Side, use_vllm
from kvpatch.target import find_target


@pytest.mark.parametrize("applied", [[], NAMES[:1], NAMES], ids=["none", "one", "all"])
def test_each_side_sees_its_own_files_and_the_install_stays(kvpatch, site, applied):
    if applied:
        kvpatch("apply", site, "--only", ",".join(applied))
    before = snapshot(site)
    _, stock, patched = stock_and_patched(find_target(site), None)
    for overlay, files in ((stock, STOCK), (patched, PATCHED)):
        for path, text in code(files).items():
            seen = overlay[path] if path in overlay else (site / path).read_bytes()
            assert seen.decode() == text
    assert snapshot(site) == before


def has_the_added_package(root, overlay):
    use_vllm(root, {**overlay, "vllm/__init__.py": b""})
    return importlib.util.find_spec("vllm.fine") is not None


def test_stock_lacks_the_modules_that_the_series_has_added(kvpatch, site):
    kvpatch("apply", site)
    _, stock, patched = stock_and_patched(find_target(site), None)
    for overlay, has in ((stock, False), (patched, True)):
        with Side() as side:
            assert (
                side.submit(has_the_added_package, str(site), overlay).result() == has
            )
