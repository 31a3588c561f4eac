"""A new release's hits beside the last one's, and the series' beside both."""

from itertools import product
from pathlib import Path

from kvpatch.sim import Group, Layout, Simulator
from rig import environment
from rig.checks.jobs import Result

_FULL, _MAMBA = Group("full", 512), Group("mamba", 512)
_WINDOW, _WIDE_WINDOW = Group("swa", 512, 1024), Group("swa", 1024, 2048)
_GROUPS = {
    "full": (_FULL,),
    "full + window": (_FULL, _WINDOW),
    "full + wide window": (_FULL, _WIDE_WINDOW),
    "full + chunked": (_FULL, Group("chunked", 512, 2048)),
    "full + Mamba": (_FULL, _MAMBA),
    "full + Mamba + window": (_FULL, _MAMBA, _WINDOW),
    "full + Mamba + wide window": (_FULL, _MAMBA, _WIDE_WINDOW),
}
_RETENTIONS = {"sparse": 0, "dense": None}
_FIRST = list(range(4000))
_SECOND = {
    "resent": _FIRST,
    "continued": [*_FIRST, *range(5000, 5700)],
    "new ending": [*_FIRST[:3900], *range(5000, 5200)],
    "branch": [*_FIRST[:2200], *range(5000, 5900)],
}


def check(old_stock: Path, stock: Path, patched: Path) -> Result:
    """Fail each case in which the series hits less than either release."""
    before, now, ours = map(_hits_on, (old_stock, stock, patched))
    result = Result()
    for case, hit in ours.items():
        row = f"{case}: old stock {before[case]}, new stock {now[case]}, patched {hit}"
        print(row)
        result.check(hit >= max(before[case], now[case], 0), row)
    fewer = sum(now[case] < before[case] for case in now)
    result.notes.append(f"the new stock hits less in {fewer}")
    return result


def _hits_on(tree: Path) -> dict[str, int]:
    with environment.side_on(tree) as side:
        return side.call(_hits)


def _hits() -> dict[str, int]:
    hits = {}
    cases = product(_GROUPS, _RETENTIONS, (False, True), _SECOND)
    for name, retention, exports, second in cases:
        layout = Layout(
            _GROUPS[name],
            retention=_RETENTIONS[retention],
            mamba_checkpoints=exports,
            num_blocks=200,
            max_model_len=8192,
        )
        if layout.has_mamba or not exports:
            case = f"{name}{' that exports' * exports}, {retention}, {second}"
            hits[case] = _second_hit(layout, _SECOND[second])
    return hits


def _second_hit(layout: Layout, prompt: list[int]) -> int:
    """Return -1 for a crash or a stall."""
    try:
        simulator = Simulator(layout)
        simulator.serve(_FIRST)
        return simulator.serve(prompt)
    except Exception as error:
        print(f"{layout}: {error!r}")
        return -1
