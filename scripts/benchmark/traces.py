"""Reads recorded traffic, in kv-cache-tester's format or Mooncake's."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from benchmark.inputs import BadInput, numbered_lines
from benchmark.traffic import Call, Run, Workload

SESSION_BLOCK = 64
MOONCAKE_BLOCK = 512
# Fewer follow-ups than this show no pattern.
_LEAST_EVIDENCE = 5

_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Turn(msgspec.Struct):
    length: _Count | None = msgspec.field(name="in", default=None)
    out: _Count | None = None
    hash_ids: list[int | str] | None = None
    t: float | None = None


class _Session(msgspec.Struct):
    requests: list[_Turn]
    block_size: _Positive | None = None
    hash_id_scope: str = "local"


class _Mooncake(msgspec.Struct):
    input_length: _Positive
    output_length: _Count
    hash_ids: list[int | str]
    timestamp: float | None = None


@dataclass(frozen=True)
class _Record:
    time: float
    session: int
    scope: int
    """Ids mean the same only within one scope."""
    block: int
    ids: list[int | str]
    length: int
    reply: int


@dataclass(frozen=True)
class Trace:
    workload: Workload
    sessions: int
    tail: int
    """Tokens at a prompt's end that its follow-up is taken to replace."""


def load(
    path: Path,
    max_reply: int,
    block: int | None = None,
    sessions: int | None = None,
    tail: int | None = None,
) -> Trace:
    """`sessions` keeps that many from the top; in Mooncake's format, requests."""
    records = list(_read(path, block))
    if tail is None:
        tail = _replaced_tail(records)
    kept = set(list(dict.fromkeys(r.session for r in records))[:sessions])
    records = sorted((r for r in records if r.session in kept), key=lambda r: r.time)
    if not records:
        raise BadInput(path, "no request with hash_ids")
    text = _Text(tail)
    calls = (
        Call(text.prompt(r), text.new(min(max(r.reply, 1), max_reply)), r.session)
        for r in records
    )
    return Trace(Workload("trace", tuple(calls)), len(kept), tail)


def _read(path: Path, block: int | None) -> Iterator[_Record]:
    has_sessions, time = None, 0.0
    for number, line in numbered_lines(path):
        try:
            fields = _decode(line)
            if has_sessions is None:
                has_sessions = "requests" in fields
            if has_sessions:
                session = msgspec.convert(fields, _Session, strict=False)
                yield from _session_records(session, number, block)
            else:
                request = msgspec.convert(fields, _Mooncake, strict=False)
                time = time if request.timestamp is None else request.timestamp
                yield _mooncake_record(request, number, time, block or MOONCAKE_BLOCK)
        except (ValueError, msgspec.MsgspecError) as problem:
            raise BadInput(f"{path}:{number}", problem) from None


def _decode(line: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(line, type=dict)
    except msgspec.MsgspecError as problem:
        raise ValueError(f"{problem}; a trace has one JSON object a line") from None


def _session_records(
    session: _Session, number: int, block: int | None
) -> Iterator[_Record]:
    block = session.block_size or block or SESSION_BLOCK
    if session.hash_id_scope not in ("local", "global"):
        raise ValueError("hash_id_scope must be `local` or `global`")
    scope = number if session.hash_id_scope == "local" else 0
    time = -1.0
    for index, turn in enumerate(session.requests):
        if turn.hash_ids is None:
            continue
        place = f"requests[{index}]"
        if not turn.length or turn.out is None:
            raise ValueError(f"{place} needs `in`, 1 or more, and `out`")
        _check_ids(f"{place}: ", turn.hash_ids, turn.length, block)
        # A session's requests stay in their order, whatever their clocks say.
        time = time + 1 if turn.t is None else max(time, turn.t)
        yield _Record(time, number, scope, block, turn.hash_ids, turn.length, turn.out)


def _mooncake_record(line: _Mooncake, number: int, time: float, block: int) -> _Record:
    ids, length = line.hash_ids, line.input_length
    _check_ids("", ids, length, block)
    return _Record(time, number, 0, block, ids, length, line.output_length)


def _check_ids(place: str, ids: list[int | str], length: int, block: int) -> None:
    if len(ids) not in (length // block, -(-length // block)):
        raise ValueError(
            f"{place}{len(ids)} hash_ids don't fit {length} tokens in blocks of "
            f"{block}; if the blocks have another size, set block_size in a "
            "session or pass --trace-block"
        )


def _replaced_tail(records: list[_Record]) -> int:
    """Find how many tokens at a prompt's end the next prompt usually replaces.

    If that is n, a prompt that ends fewer than n tokens past a block loses the block.
    """
    followed: Counter[int] = Counter()
    lost: Counter[int] = Counter()
    for before, after in itertools.pairwise(records):
        whole, rest = divmod(before.length, before.block)
        if before.session != after.session or not 0 < whole <= len(after.ids):
            continue
        if before.ids[: whole - 1] == after.ids[: whole - 1]:
            followed[rest] += 1
            lost[rest] += before.ids[whole - 1] != after.ids[whole - 1]
    tail = 0
    while followed[tail] >= _LEAST_EVIDENCE and 2 * lost[tail] > followed[tail]:
        tail += 1
    return tail


class _Text:
    """Gives each block a token, so that prompts share just what their ids share."""

    def __init__(self, tail: int) -> None:
        self._tail = tail
        self._tokens = itertools.count(1)
        # These are keyed by the token of the block before; a scope's is negative.
        self._blocks: dict[tuple[int, int | str], Run] = {}
        self._endings: dict[tuple[int, int], tuple[Run, ...]] = {}
        self._unfinished: dict[int, Run] = {}

    def new(self, length: int) -> Run:
        return next(self._tokens), length

    def prompt(self, record: _Record) -> tuple[Run, ...]:
        runs = []
        parent = -record.scope
        for name in record.ids:
            run = self._blocks.get((parent, name))
            if run is None:
                begun = self._unfinished.pop(parent, None)
                token, _ = begun or self.new(0)
                run = self._blocks[parent, name] = token, record.block
            runs.append(run)
            parent = run[0]
        rest = record.length - len(runs) * record.block
        if rest < 0:  # The partial block has an id.
            runs[-1] = parent, record.block + rest
        elif rest:
            runs += self._ending(parent, rest)
        return tuple(runs)

    def _ending(self, parent: int, length: int) -> tuple[Run, ...]:
        """A partial block with no id: the next prompt to carry on from it shares it."""
        if (parent, length) not in self._endings:
            token, earlier = self._unfinished.get(parent, (0, length))
            if earlier >= length:
                token, _ = self.new(0)
            self._unfinished[parent] = token, length
            kept = max(length - self._tail, 0)
            runs = (token, kept), self.new(length - kept)
            self._endings[parent, length] = tuple(run for run in runs if run[1])
        return self._endings[parent, length]
