"""Seeded traffic of many shapes, on which a resume policy might lose to stock."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from benchmark import layouts
from benchmark.replays import Job
from kvpatch.advise import description
from kvpatch.traffic.calls import Call, Run, Workload, merged

_LAYOUTS = (
    *(layouts.NAMED[name] for name in ("qwen", "dflash", "gemma-256")),
    "full page=32; swa page=16 window=128 count=5; unit=8",
    "full page=128; mamba page=128 count=2; swa page=128 window=256; unit=16",
)
_REQUESTS = 256
_POOLS = 0.4, 4.0
"""From short to roomy, as a multiple of what the live sessions hold."""

_Text = tuple[Run, ...]
_Session = Iterator[tuple[_Text, Run]]
"""Each request's prompt and reply."""


class _Tenant:
    """One client. Its first token sets it apart, as a `cache_salt` does."""

    def __init__(self, rng: random.Random, tokens: Iterator[int], block: int) -> None:
        self.rng, self._tokens = rng, tokens
        self._document = block * rng.randint(4, 24)
        self._message = max(int(block * rng.choice((0.1, 0.4, 1.5))), 8)
        self._reply = rng.choice((2, 8, min(block, 48)))
        self._long_reply = min(block, 256) // rng.choice((1, 2))
        self.turns = rng.randint(3, 12)
        self.system = (self._text(rng.choice((1, self._document // 3))),)

    def _text(self, length: int) -> Run:
        return next(self._tokens), self.rng.randint(length // 2 + 1, length * 3 // 2)

    def start(self) -> _Text:
        return *self.system, self._text(self._document)

    def message(self) -> Run:
        return self._text(self._message)

    def reply(self) -> Run:
        return self._text(self._reply)

    def long_reply(self) -> Run:
        return self._text(self._long_reply)


def _chat(
    tenant: _Tenant, reply_of: Callable[[_Tenant], Run] = _Tenant.reply
) -> _Session:
    prompt = tenant.start()
    for _ in range(tenant.turns):
        yield prompt, (reply := reply_of(tenant))
        prompt = *prompt, reply, tenant.message()


def _edits(tenant: _Tenant) -> _Session:
    """A quarter of the turns replace the last message."""
    earlier = tenant.start()
    for _ in range(2 * tenant.turns):
        prompt = *earlier, tenant.message()
        yield prompt, (reply := tenant.reply())
        if tenant.rng.random() > 0.25:
            earlier = *prompt, reply


def _cycle(tenant: _Tenant) -> _Session:
    """The same documents in turn, often more than fit."""
    for document in [tenant.start() for _ in range(tenant.turns // 2)] * 4:
        yield document, tenant.reply()


def _unused_replies(tenant: _Tenant) -> _Session:
    """A template replaces the prompt's last tokens, and the reply with them."""
    prompt = tenant.start()
    for _ in range(tenant.turns):
        yield (*prompt, (tenant.message()[0], 4)), tenant.reply()
        prompt = *prompt, tenant.message()


def _questions(tenant: _Tenant) -> _Session:
    document = tenant.start()
    for _ in range(tenant.turns):
        yield (*document, tenant.message()), tenant.reply()


def _replayed(tenant: _Tenant) -> _Session:
    yield from list(_chat(tenant)) * 2


def _tree_search(tenant: _Tenant) -> _Session:
    nodes = [tenant.start()]
    for _ in range(2 * tenant.turns):
        prompt = *tenant.rng.choice(nodes), tenant.message()
        yield prompt, (reply := tenant.reply())
        nodes.append((*prompt, reply))


def _dropped_thinking(tenant: _Tenant) -> _Session:
    """Each user turn drops the tool calls since the one before."""
    kept = tenant.start()
    for _ in range(3):
        prompt = kept
        for _ in range(tenant.turns // 2 + 1):
            yield prompt, (reply := tenant.reply())
            prompt = *prompt, reply, tenant.message()
        kept = *kept, tenant.message()


_SHAPES: dict[str, Callable[[_Tenant], _Session]] = {
    "chats": _chat,
    "replies": lambda tenant: _chat(tenant, _Tenant.long_reply),
    "edits": _edits,
    "a cycle": _cycle,
    "unused replies": _unused_replies,
    "questions": _questions,
    "replays": _replayed,
    "tree search": _tree_search,
    "dropped thinking": _dropped_thinking,
}


def trial(seed: int) -> Job:
    rng, tokens, sessions = random.Random(seed), itertools.count(10), itertools.count()
    layout = description.load(rng.choice(_LAYOUTS)).layout
    block = layout.scheduler_block
    before = rng.choices(list(_SHAPES), k=rng.randint(1, 3))
    if rng.random() < 0.1:  # Misses that no room would cure, beside returns.
        before = ["edits", "a cycle"]
    tenants = [_Tenant(rng, tokens, block) for _ in before]
    after = (
        [rng.choice(list(_SHAPES)) for _ in tenants] if rng.random() < 0.4 else before
    )
    is_regular, width = rng.random() < 0.5, rng.randint(8, 32)
    end = _REQUESTS / width

    timed, held = [], 0.0
    for lane in range(width):
        index, time, longest = lane % len(tenants), lane / width, 0
        while time < end:
            shape, session = (before, after)[time > end / 2][index], next(sessions)
            for prompt, reply in _SHAPES[shape](tenants[index]):
                if time < end:
                    timed.append((time, Call(merged(prompt), reply, session)))
                    longest = max(longest, timed[-1][1].length)
                time += 1 if is_regular else rng.expovariate(1)
        held += sum(
            1 if g.kind == "mamba" else min(longest, g.window or longest) / g.page
            for g in layout.groups
        )
    name = " + ".join(before) + f", then {' + '.join(after)}" * (after != before)
    calls = tuple(call for _, call in sorted(timed, key=lambda entry: entry[0]))
    workload = Workload(name, calls)
    layout = replace(
        layout,
        unit=rng.choice((None, layout.unit)),
        num_blocks=round(held * math.exp(rng.uniform(*map(math.log, _POOLS)))),
        max_model_len=workload.longest + block,
        max_batched_tokens=8 * block,
    )
    return Job(workload, layout, in_flight=rng.choice((1, 1, 1, 6)))
