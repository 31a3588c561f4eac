"""`advise`'s findings as a person reads them."""

import textwrap
from collections.abc import Sequence
from typing import Any

Fields = dict[str, Any]
_WIDTH = 88
_POOLS = {0.5: "half the pool", 2: "twice the pool", 4: "4 times the pool"}


def lines(found: Fields, apply: str | None) -> list[str]:
    """`apply` is the command that would patch the target, unless that is done."""
    pool, traffic, advice = found["pool"], found["traffic"], found["advice"]
    sizes = [f"{pool['blocks']:,} blocks", f"{pool['tokens']:,} tokens"]
    if pool["block_bytes"]:
        sizes.append(f"{pool['blocks'] * pool['block_bytes'] / (1 << 30):,.2f} GiB")
    start = "full" if pool["starts_full"] else "empty"
    sent = _counted(traffic["requests"], "request")
    sent += f" in {_counted(traffic['conversations'], 'conversation')}"
    text = [
        f"Layout:  {found['layout']}",
        f"Pool:    {', '.join(sizes)}; it starts {start}",
        f"Traffic: {sent}; {traffic['warm_requests']:,} warm (could hit)",
    ]
    refused = {row["reason"]: row["name"] for row in reversed(found["refused"])}
    text += _bullets(
        found["notes"]
        + [
            f"{name.capitalize()}: {reason}"
            for reason, name in reversed(refused.items())
            if not advice or reason not in advice["reason"]
        ]
    )
    base = found["results"][0]
    text += ["", *_table(found["results"], traffic["least_prefill_tokens"]), ""]
    if rooms := found.get("room"):
        text += [*_rooms(rooms, base), ""]
    if "error" in found:
        text.append("Interrupted: some rows are missing.")
    if advice:
        text += _advice(advice, found.get("stock_is_enough"), apply)
    return text


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _bullets(remarks: Sequence[str]) -> list[str]:
    wrap = textwrap.TextWrapper(_WIDTH, "- ", "  ", break_on_hyphens=False).wrap
    return [line for remark in remarks for line in wrap(remark)]


def _advice(advice: Fields, enough: Fields | None, apply: str | None) -> list[str]:
    text = []
    if enough:
        changes = [" ".join(enough["flags"])] * bool(enough["flags"])
        changes += [f"{name} unset" for name in enough["unset"]]
        how = f"with {' and '.join(changes)}" if changes else "as it is"
        text.append(f"Stock {how} is enough.")
        fixes = "Its fixes are another matter: `kvpatch check` says which you need."
        text += textwrap.wrap(f"{enough['reason']} {fixes}", _WIDTH)
        text += ["", "If you run the series:"]
    if apply:
        text.append(f"The patched rows need `{apply}`.")
    text += textwrap.wrap(advice["reason"], _WIDTH)
    if advice["unit"]:
        text.append("A hit's length tells clients more with a unit: see cache_salt.")
    else:
        text.append("--prefix-match-unit: leave it unset.")
    if advice["unset"]:
        text.append(f"Unset: {' '.join(advice['unset'])}")
    if advice["flags"]:
        text.append(f"Use: {' '.join(advice['flags'])}")
    return text


def _figures(row: Fields, base: Fields) -> list[str]:
    return [
        f"{row['prefill_tokens']:,}",
        f"{row['prefill_tokens'] / base['prefill_tokens']:.3f}",
        f"{row['median_recomputed_tokens']:,}",
        f"{row['p95_recomputed_tokens']:,}",
    ]


def _heads(title: str, base: Fields) -> list[list[str]]:
    return [
        ["", "total prefill,", "against", "recomputed,", "95th"],
        [title, "tokens", base["name"], "median", "percentile"],
    ]


def _table(results: Sequence[Fields], least: int) -> list[str]:
    base = results[0]
    above, below = _heads("", base)
    rows = [[*above, "scheduler,"], [*below, "ms a request"]]
    for row in results:
        rows.append([row["name"], *_figures(row, base), f"{row['scheduler_ms']:.1f}"])
    share = f"{least / base['prefill_tokens']:.3f}"
    return _aligned([*rows, ["the least possible", f"{least:,}", share, "0", "0", ""]])


def _rooms(rooms: Sequence[Fields], base: Fields) -> list[str]:
    rows, last = _heads("With other room", base), None
    reasons: dict[tuple[str, str], list[str]] = {}
    for row in rooms:
        if row["pool_factor"] != 1:
            room = _POOLS[row["pool_factor"]]
        elif row["kv_offloading_size"]:
            room = f"--kv-offloading-size {row['kv_offloading_size']:g}"
        else:
            room = f"a CPU tier of {row['tier_factor']:g} pools"
        if "reason" in row:
            reasons.setdefault((room, row["reason"]), []).append(row["name"])
            continue
        rows += [[room, "", "", "", ""]] * (room != last)
        rows.append([f"  {row['name']}", *_figures(row, base)])
        last = room
    return _aligned(rows) + _bullets(
        [
            f"Not with {room} ({'; '.join(names)}): {reason}"
            for (room, reason), names in reasons.items()
        ]
    )


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    ]
