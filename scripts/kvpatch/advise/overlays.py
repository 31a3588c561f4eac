"""The target's files as stock has them, and as the series would leave them."""

from kvpatch.contents import Files, read_file
from kvpatch.errors import Conflict
from kvpatch.files import locked
from kvpatch.installer.install import Install
from kvpatch.installer.sandbox import sandbox
from kvpatch.installer.survey import State, survey
from kvpatch.pins import Pin, get_pin
from kvpatch.series import require_series
from kvpatch.side import Overlay
from kvpatch.target import Target


def stock_and_patched(
    target: Target, version: str | None
) -> tuple[Pin, Overlay, Overlay]:
    """Either may be what the target holds now, or neither. Nothing is written there."""
    with locked(target.package):
        install = None if target.is_checkout else Install(target)
        version = version or (install.recorded_pin() if install else None)
        pin = get_pin(version) if version else target.pin()
        series = require_series(pin)
        # An install may hold another series, which only its record can undo.
        originals = {p: install.original(p) for p in install.ours} if install else {}
        with sandbox(pin) as box:
            paths = {*box.paths(*series, code_only=True), *originals}
            now = {path: read_file(target.root / path) for path in sorted(paths)}
            plan = survey(box, box.store(now | originals), series, checkout=False)
            for verdict in plan.having(State.CONFLICTING):
                raise Conflict(
                    f"{verdict.patch.name} {verdict.detail} in {target.root}: "
                    f"run this on vLLM {pin.version} as released"
                )
            stock = originals | box.changes(plan.start, plan.bare)
            patched = originals | box.changes(plan.start, plan.end)

    def overlay(files: Files) -> Overlay:
        differing = {path: file for path, file in files.items() if file != now[path]}
        return {path: file.data if file else None for path, file in differing.items()}

    return pin, overlay(stock), overlay(patched)
