"""The requests that `verify` sends, and how far apart their replies are."""

import random
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

from kvpatch.verify.plan import REPLY, STEPS, TAIL, Plan, Scene

Tokens = list[int]
PASSAGE = 16
_CUE = 6
_CALIBRATION_ROUNDS = 4


@dataclass
class Reply:
    tokens: Tokens = field(default_factory=list)
    logprobs: list[dict[str, float]] = field(default_factory=list)
    """At each step, those of the likeliest tokens."""
    seconds: float = 0.0
    """Until the first token."""
    hit: int | None = None
    """The cached tokens, if the server says. Of a batch, it says only the first."""

    def after(self, steps: int) -> "Reply":
        return Reply(self.tokens[steps:], self.logprobs[steps:])


def distance(one: Reply, other: Reply) -> float:
    """Return the largest gap in logprob, over the steps that have the same history.

    Rounding moves every logprob a little, and wrong KV moves some of them far.
    """
    gaps: list[float] = []
    for step, (a, b) in enumerate(zip(one.logprobs, other.logprobs, strict=False)):
        # A token that one side doesn't list is at most as likely as its last.
        last_a, last_b = min(a.values()), min(b.values())
        gaps += [a[token] - b.get(token, last_b) for token in a]
        gaps += [b[token] - a.get(token, last_a) for token in b]
        if one.tokens[step] != other.tokens[step]:
            break
    return max(gaps)


class Server(Protocol):
    def complete(
        self, prompts: Sequence[Tokens], count: int, salt: str, engine: int = 0
    ) -> list[Reply]: ...

    def cold(
        self, prompts: Sequence[Tokens], count: int, engine: int = 0
    ) -> list[Reply]: ...


@dataclass(frozen=True)
class Comparison:
    kind: str
    scene: Scene
    prompt_tokens: int
    warm: Reply
    cold: Reply
    noise: float
    """The distance between two cold runs of the scene's own prompt."""

    @property
    def distance(self) -> float:
        return distance(self.warm, self.cold)


@dataclass(frozen=True)
class Calibration:
    noise: list[float]
    """Distances between cold runs that compute the same thing in different ways."""
    signal: list[float]
    """Distances between cold runs whose prompts differ in one passage."""
    resolution: float
    """The least gap between two logprobs. In bf16 that is one rounding of a logit."""


def new_salt() -> str:
    """Not seeded: a second run must not hit what the first one cached."""
    return f"kvpatch-verify-{secrets.token_hex(16)}"


class Script:
    def __init__(self, server: Server, plan: Plan, words: Tokens, seed: int) -> None:
        self.plan = plan
        self._server = server
        self._words = words
        self._random = random.Random(seed)

    def calibrate(self) -> Calibration:
        """Decode prompts in batches, then prefill each alone with its reply.

        A server may repeat itself to the last bit and still round otherwise after a
        hit, which moves the end of a forward pass. So does decoding.
        """
        prompts, answers = [], []
        for _ in range(_CALIBRATION_ROUNDS):
            batch = [self._prompt(length) for length in self.plan.short_lengths]
            prompts += batch
            answers += self._server.complete(batch, REPLY + STEPS, new_salt())
        noise, signal = [], []
        for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            (prefilled,) = self._server.cold([prompt + answer.tokens[:REPLY]], STEPS)
            noise.append(distance(answer.after(REPLY), prefilled))
            if index % 2:
                (changed,) = self._server.cold([self._changed(prompt)], STEPS)
                signal.append(distance(answer, changed))
        steps = (sorted({*step.values()}) for a in answers for step in a.logprobs)
        gaps = (high - low for step in steps for low, high in pairwise(step))
        return Calibration(noise, signal, min(gaps, default=0))

    def play(self, scene: Scene) -> Iterator[Comparison]:
        """Cache a new prompt and reuse it in every way, as far as the caller reads."""
        server, engine = self._server, scene.engine
        salt, first = new_salt(), self._prompt(scene.length)
        (answer,) = server.complete([first], REPLY + STEPS, salt, engine)
        # At once, so that it misses if a balancer lets the engines take turns.
        (resent,) = server.complete([first], STEPS, salt, engine)
        turn = first + answer.tokens[:REPLY]
        (prefilled,) = server.cold([turn], STEPS, engine)
        noise = distance(answer.after(REPLY), prefilled)

        yield Comparison("resend", scene, len(first), resent, answer, noise)
        (warm,) = server.complete([turn], STEPS, salt, engine)
        yield Comparison("next turn", scene, len(turn), warm, prefilled, noise)
        for kind, prompts in self._reuses(scene, first):
            warms = server.complete(prompts, STEPS, salt, engine)
            colds = server.cold(prompts, STEPS, engine)
            for prompt, warm, cold in zip(prompts, warms, colds, strict=True):
                yield Comparison(kind, scene, len(prompt), warm, cold, noise)

    def _reuses(
        self, scene: Scene, first: Tokens
    ) -> Iterator[tuple[str, list[Tokens]]]:
        block = self.plan.block
        if scene.has_burst:
            # Twins that fill the block in which their hit ends. An idle engine starts
            # on the first prompt alone, and the rest arrive during that step.
            beyond = -len(first) % block + block + TAIL
            lead, a, b = (self._continued(first, beyond) for _ in range(3))
            yield "burst", [lead, a, a, b, b]
        yield "extension", [self._continued(first, TAIL)]
        trunk = first[: -min(block // 3 + _CUE, len(first) // 2)]
        # Sparse retention keeps a junction only once a request has left there.
        for _ in range(2):
            yield "branch", [self._continued(trunk, TAIL)]

    def _text(self, length: int) -> Tokens:
        return self._random.choices(self._words, k=length)

    def _passage(self, shared: int) -> slice:
        """The last tokens that a hit on a shared prefix of this length would cover."""
        unit = self.plan.unit
        end = max((shared - 1) // unit * unit, PASSAGE)
        return slice(end - PASSAGE, end)

    def _prompt(self, length: int) -> Tokens:
        """End by quoting the passage's start: a trained model then reads the rest."""
        prompt = self._text(length)
        prompt[-_CUE:] = prompt[self._passage(length)][:_CUE]
        return prompt

    def _continued(self, prefix: Tokens, length: int) -> Tokens:
        cue = prefix[self._passage(len(prefix))][:_CUE]
        return prefix + self._text(length - _CUE) + cue

    def _changed(self, prompt: Tokens) -> Tokens:
        """Replace the passage, but not the end that quotes it."""
        changed = list(prompt)
        changed[self._passage(len(prompt))] = self._text(PASSAGE)
        changed[-_CUE:] = prompt[-_CUE:]
        return changed
