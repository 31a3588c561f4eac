"""The formats that hold no text: kv-cache-tester's sessions and Mooncake's."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from kvpatch.traffic.files import Ledger
from kvpatch.traffic.records import (
    Blocks,
    Count,
    Fields,
    Positive,
    Record,
    Reply,
    Scope,
    checked,
)

SESSION_BLOCK = 64
MOONCAKE_BLOCK = 512
MAX_DEPTH = 16


class _Turn(msgspec.Struct):
    length: Count | None = msgspec.field(name="in", default=None)
    out: Count | None = None
    hash_ids: list[int | str] | None = None
    t: float | None = None
    requests: "list[_Turn] | None" = None
    """A sub-agent's. Their clock starts at this entry's `t`."""


class _Session(msgspec.Struct):
    requests: list[_Turn]
    block_size: Positive | None = None
    hash_id_scope: Literal["local", "global"] = "local"


class _Mooncake(msgspec.Struct):
    input_length: Positive
    output_length: Count
    hash_ids: list[int | str]
    timestamp: float | None = None


def session(
    fields: Fields, number: int, block_size: int | None, ledger: Ledger
) -> Iterator[Record]:
    found = checked(fields, _Session, "not a session")
    size = found.block_size or block_size or SESSION_BLOCK
    scope = Scope(salt=number if found.hash_id_scope == "local" else None)

    def walk(turns: list[_Turn], path: str, start: float) -> Iterator[Record]:
        if path.count(".") >= MAX_DEPTH:
            raise ValueError(f"sub-agents nest deeper than {MAX_DEPTH}, the limit")
        time = start - 1
        for index, turn in enumerate(turns):
            place = f"{path}requests[{index}]"
            # Requests stay in their order, whatever their clocks say.
            now = time + 1 if turn.t is None else max(time, start + turn.t)
            if turn.hash_ids is not None:
                if not turn.length or turn.out is None:
                    raise ValueError(f"{place} needs `in`, 1 or more, and `out`")
                time = now
                prompt = _blocks(f"{place}: ", turn.hash_ids, size, turn.length)
                yield Record(prompt, Reply(length=turn.out), time, scope, number)
                if path:
                    ledger.remark("Sub-agents' requests, replayed with their sessions")
            elif not turn.requests:
                ledger.remark("Entries without hash_ids, left out")
            if turn.requests:
                yield from walk(turn.requests, f"{place}.", now)

    return walk(found.requests, "", 0)


def mooncake(fields: Fields, block_size: int | None) -> Iterator[Record]:
    found = checked(fields, _Mooncake, "not in Mooncake's format")
    size = block_size or MOONCAKE_BLOCK
    prompt = _blocks("", found.hash_ids, size, found.input_length)
    yield Record(prompt, Reply(length=found.output_length), found.timestamp)


def _blocks(place: str, ids: list[int | str], size: int, length: int) -> Blocks:
    if len(ids) not in (length // size, -(-length // size)):
        raise ValueError(
            f"{place}{len(ids)} hash_ids don't fit {length} tokens in blocks of "
            f"{size}; if the blocks have another size, set block_size in a "
            "session or pass --trace-block"
        )
    return Blocks(ids, size, length)
