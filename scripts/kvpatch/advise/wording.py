"""`advise`'s findings as a person reads them."""

import textwrap
from collections.abc import Sequence
from typing import Any

from kvpatch.report import columns, counted

Fields = dict[str, Any]
_WIDTH = 88
_POOLS = {0.5: "half the pool", 2: "twice the pool", 4: "4 times the pool"}
_NEAR = 0.05
"""A predicted hit rate that is further from the server's calls for a warning."""


def lines(found: Fields, apply: str | None) -> list[str]:
    """`apply` is the command that would patch the target, unless that is done."""
    pool, traffic, advice = found["pool"], found["traffic"], found["advice"]
    sizes = [f"{pool['blocks']:,} blocks", f"{pool['tokens']:,} tokens"]
    if pool["block_bytes"]:
        sizes.append(f"{pool['blocks'] * pool['block_bytes'] / (1 << 30):,.2f} GiB")
    start = "full" if pool["starts_full"] else "empty"
    sent = counted(traffic["requests"], "request")
    sent += f" in {counted(traffic['conversations'], 'conversation')}"
    text = [
        f"Layout:  {found['layout']}",
        f"Pool:    {', '.join(sizes)}; it starts {start}",
        f"Traffic: {sent}; {traffic['warm_requests']:,} warm (could hit)",
        *_server(found["server"]),
    ]
    refused = {row["reason"]: row["name"] for row in reversed(found["refused"])}
    refusals = [
        f"{name.capitalize()}: {reason}"
        for reason, name in reversed(refused.items())
        if not advice or reason not in advice["reason"]
    ]
    text += _bullets(found["notes"] + refusals)
    text += ["", *_table(found["results"], traffic["least_prefill_tokens"]), ""]
    if found["room"]:
        text += [*_rooms(found["room"], found["results"][0]), ""]
    if "error" in found:
        text.append("Interrupted: some rows are missing.")
    if advice:
        text += _advice(advice, found["stock_is_enough"], apply)
        text += ["", _best(found["best"], found["results"][0])]
    return text


def _bullets(remarks: Sequence[str]) -> list[str]:
    wrap = textwrap.TextWrapper(_WIDTH, "- ", "  ", break_on_hyphens=False).wrap
    return [line for remark in remarks for line in wrap(remark)]


def _server(server: Fields | None) -> list[str]:
    if not (server and server["predicted"]):
        return []
    logged, predicted = server["hit_rate"], server["predicted"]
    ours = " and ".join(f"{rate:.1%} for `{name}`" for name, rate in predicted.items())
    over = counted(server["requests"], "request")
    text = [
        f"Hits:    {logged:.1%} of the tokens of {over} in the log; predicted {ours}"
    ]
    if all(abs(rate - logged) > _NEAR for rate in predicted.values()):
        warning = (
            "The prediction is far from the server's hits, so trust the rows less. "
            "Check the layout, the pool and the flags; the log may also lack traffic, "
            "or come from several engines or starts."
        )
        text += _bullets([warning])
    return text


def _how(row: Fields) -> str:
    changes = [" ".join(row["flags"])] if row["flags"] else []
    changes += [f"{name} unset" for name in row["unset"]]
    return f"with {' and '.join(changes)}" if changes else "as it is"


def _advice(advice: Fields, enough: Fields | None, apply: str | None) -> list[str]:
    text = []
    if enough:
        text.append(f"Stock {_how(enough)} is enough.")
        text += [*textwrap.wrap(enough["reason"], _WIDTH), "", "If you run the series:"]
    if apply:
        text.append(f"The patched rows need `{apply}`.")
    text += textwrap.wrap(advice["reason"], _WIDTH)
    if not advice["unit"]:
        text.append("--prefix-match-unit: leave it unset.")
    if advice["unset"]:
        text.append(f"Unset: {' '.join(advice['unset'])}")
    if advice["flags"]:
        text.append(f"Use: {' '.join(advice['flags'])}")
    return text


def _best(best: Fields, base: Fields) -> str:
    """One line, however long, for `tail -1`."""
    share = best["prefill_tokens"] / base["prefill_tokens"]
    return (
        f"Best: {'patched' if best['patched'] else 'stock'} {_how(best)}, at "
        f"{share:.3f} times the prefill of {base['name']}. "
        f"The trade: {'; '.join(best['trades']) or 'none that these replays show'}."
    )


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
    return columns(
        [*rows, ["the least possible", f"{least:,}", share, "0", "0", ""]], 1
    )


def _room(row: Fields) -> str:
    if row["pool_factor"] != 1:
        return _POOLS[row["pool_factor"]]
    if row["kv_offloading_size"]:
        return f"--kv-offloading-size {row['kv_offloading_size']:g}"
    return (
        f"a CPU tier of {row['tier_factor']:g} pools"
        if row["tier_factor"]
        else "no CPU tier"
    )


def _rooms(rooms: Sequence[Fields], base: Fields) -> list[str]:
    rows, last = _heads("With other room", base), None
    reasons: dict[tuple[str, str], list[str]] = {}
    losses = {}
    for row in rooms:
        room = _room(row)
        if "reason" in row:
            reasons.setdefault((room, row["reason"]), []).append(row["name"])
            continue
        if room != last:
            rows.append([room, "", "", "", ""])
        rows.append([f"  {row['name']}", *_figures(row, base)])
        last = room
        if "tier_loses" in row:
            losses[row["name"]] = row["tier_loses"]
    remarks = [
        f"A CPU tier costs `{name}` more than none. {why}"
        for name, why in losses.items()
    ]
    remarks += [
        f"Not with {room} ({'; '.join(names)}): {reason}"
        for (room, reason), names in reasons.items()
    ]
    return columns(rows, 1) + _bullets(remarks)
