"""Seeded synthetic traffic: several sessions that take turns."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from kvpatch.traffic.calls import Call, Run, Workload

SESSIONS = 6
TURNS = 6
QUESTIONS = 10
# The least and the most tokens.
OPENING = (5000, 9000)
SYSTEM_PROMPT = (4700, 5300)
MESSAGE = (40, 400)
REPLY = (60, 180)
SHORT_REPLY = (8, 24)

TENANT_REQUESTS = 800
LIVE_TENANTS = 4
ONE_OFF_SHARE = 0.3
TENANT_QUESTIONS = (2, 6)
TENANT_PROMPT = (3000, 8000)
TENANT_QUESTION = (200, 800)


class _Writer:
    """Makes texts that share nothing with each other."""

    def __init__(self) -> None:
        self.random = random.Random(0)
        self._tokens = itertools.count(1)

    def __call__(self, lengths: tuple[int, int]) -> Run:
        return next(self._tokens), self.random.randint(*lengths)


def _resend(text: _Writer) -> Iterator[Call]:
    prompt = (text(OPENING),)
    for _ in range(TURNS):
        yield Call(prompt, text(SHORT_REPLY))


def _chat(text: _Writer, keeps_replies: bool = True) -> Iterator[Call]:
    prompt: tuple[Run, ...] = (text(OPENING),)
    for _ in range(TURNS):
        reply = text(REPLY)
        yield Call(prompt, reply)
        prompt += (reply if keeps_replies else text(REPLY), text(MESSAGE))


def _fan_out(text: _Writer) -> Iterator[Call]:
    system = text(SYSTEM_PROMPT)
    for _ in range(QUESTIONS):
        yield Call((system, text(MESSAGE)), text(SHORT_REPLY))


SYNTHETIC: dict[str, Callable[[_Writer], Iterator[Call]]] = {
    "resend": _resend,
    "chat": _chat,
    "chat-rewritten": lambda text: _chat(text, keeps_replies=False),
    "fan-out": _fan_out,
}


def synthetic(name: str, sessions: int = SESSIONS) -> Workload:
    """Each round has one call from every session, in a new order."""
    text = _Writer()
    scripts = [
        [replace(call, session=session) for call in SYNTHETIC[name](text)]
        for session in range(sessions)
    ]
    rounds = (text.random.sample(turn, sessions) for turn in zip(*scripts, strict=True))
    return Workload(name, tuple(itertools.chain.from_iterable(rounds)))


def tenants(requests: int = TENANT_REQUESTS) -> Workload:
    """A few system prompts at a time, each asked a few questions, among one-offs."""
    text = _Writer()
    sessions = itertools.count()

    live: list[list[Call]] = [[] for _ in range(LIVE_TENANTS)]
    calls = []
    for _ in range(requests):
        if text.random.random() < ONE_OFF_SHARE:
            prompt = (text(TENANT_PROMPT),)
            calls.append(Call(prompt, text(SHORT_REPLY), next(sessions)))
            continue
        waiting = text.random.choice(live)
        if not waiting:
            questions = text.random.randint(*TENANT_QUESTIONS)
            system, session = text(TENANT_PROMPT), next(sessions)
            waiting += [
                Call((system, text(TENANT_QUESTION)), text(SHORT_REPLY), session)
                for _ in range(questions)
            ]
        calls.append(waiting.pop())
    return Workload("tenants", tuple(calls))


def mixed() -> Workload:
    """Chats that keep their replies, chats that don't, and tenants, all interleaved."""
    parts = synthetic("chat", 16), synthetic("chat-rewritten", 16), tenants(200)

    def apart(call: Call, part: int) -> Call:
        runs = ((t * len(parts) + part, n) for t, n in (*call.prompt, call.reply))
        *prompt, reply = runs
        return Call(tuple(prompt), reply, call.session * len(parts) + part)

    timed = [
        (index / len(workload.calls), apart(call, part))
        for part, workload in enumerate(parts)
        for index, call in enumerate(workload.calls)
    ]
    timed.sort(key=lambda pair: pair[0])
    return Workload("built-in", tuple(call for _, call in timed))
