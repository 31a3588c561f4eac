"""The requests that `verify` sends, and how far apart their replies are."""

import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

STEPS = 4
"""The tokens compared. The later ones read what the first wrote after the hit."""
REPLY = 24
TAIL = 40
PASSAGE = 16
CUE = 6

Tokens = list[int]


@dataclass
class Reply:
    tokens: Tokens = field(default_factory=list)
    logprobs: list[dict[str, float]] = field(default_factory=list)
    """At each step, those of the likeliest tokens."""
    seconds: float = 0.0
    """Until the first token."""
    hit: int | None = None
    """The cached tokens, if the server says. Of a batch, it says only the first."""


Complete = Callable[[Sequence[Tokens], int, str], list[Reply]]


def distance(one: Reply, other: Reply) -> float:
    """Return the mean gap in logprob, over the steps that have the same history."""
    gaps = []
    for step, (a, b) in enumerate(zip(one.logprobs, other.logprobs, strict=False)):
        # A token that one side doesn't list is at most as likely as its last.
        last_a, last_b = min(a.values()), min(b.values())
        gaps += [abs(a[token] - b[token]) for token in a if token in b]
        gaps += [max(0, a[token] - last_b) for token in a if token not in b]
        gaps += [max(0, b[token] - last_a) for token in b if token not in a]
        if one.tokens[step] != other.tokens[step]:
            break
    return fmean(gaps)


@dataclass(frozen=True)
class Comparison:
    kind: str
    length: int
    """That of the prompt that was cached first."""
    prompt_tokens: int
    warm: Reply
    cold: Reply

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


def lengths_for(block: int, unit: int, at_least: int) -> list[int]:
    """Return lengths around a block's end, and around a unit's end inside a block."""
    end = -(-max(at_least, 4 * TAIL) // block) * block
    inside = end + (block // 2 // unit * unit or block // 2)
    return sorted({end - 1, end, end + 1, inside, inside + min(unit, block // 2) // 2})


def room_needed(block: int, length: int) -> int:
    """Return a bound on any request's tokens in the scene of that length."""
    return length + 2 * block + REPLY + TAIL + 2 * STEPS


class Script:
    def __init__(
        self, complete: Complete, words: Tokens, block: int, unit: int, seed: int
    ) -> None:
        self.complete = complete
        self.words = words
        self.block = block
        self.unit = unit
        self.random = random.Random(seed)

    def calibrate(self, lengths: Sequence[int]) -> Calibration:
        """Run prompts cold: alone, in a batch, and with decoded tokens prefilled.

        A server may repeat itself to the last bit and still round otherwise after a
        hit, which moves the end of a forward pass. So does the third way.
        """
        lengths = [*lengths, *lengths]
        prompts = [self._continued(self._text(length), TAIL) for length in lengths]
        batch = self.complete(prompts, REPLY + STEPS, _salt())
        noise, signal = [], []
        for length, prompt, batched in zip(lengths, prompts, batch, strict=True):
            alone = self._cold(prompt)
            decoded = Reply(batched.tokens[REPLY:], batched.logprobs[REPLY:])
            prefilled = self._cold(prompt + batched.tokens[:REPLY])
            noise += [distance(alone, batched), distance(decoded, prefilled)]
            changed = list(prompt)
            changed[self._passage(length)] = self._text(PASSAGE)
            signal.append(distance(alone, self._cold(changed)))
        steps = (sorted({*step.values()}) for cold in batch for step in cold.logprobs)
        gaps = (high - low for step in steps for low, high in pairwise(step))
        return Calibration(noise, signal, min(gaps, default=0))

    def scene(self, length: int) -> Iterator[Comparison]:
        """Cache a new prompt of this length, and reuse it in every way."""
        salt, first = _salt(), self._text(length)
        first[-CUE:] = first[self._passage(length)][:CUE]
        (answer,) = self.complete([first], REPLY, salt)
        colds = {tuple(first): answer}
        for kind, prompts in self._reuses(first, answer.tokens):
            warms = self.complete(prompts, STEPS, salt)
            for prompt, warm in zip(prompts, warms, strict=True):
                if tuple(prompt) not in colds:
                    colds[tuple(prompt)] = self._cold(prompt)
                yield Comparison(kind, length, len(prompt), warm, colds[tuple(prompt)])

    def _reuses(self, first: Tokens, reply: Tokens) -> list[tuple[str, list[Tokens]]]:
        # Twins that fill the block in which their hit ends. An idle engine starts on
        # the first prompt alone, and the rest arrive during that step.
        beyond = -len(first) % self.block + self.block + TAIL
        lead, a, b = (self._continued(first, beyond) for _ in range(3))
        trunk = first[: -min(self.block // 3 + CUE, len(first) // 2)]
        return [
            ("burst", [lead, a, a, b, b]),
            ("resend", [first]),
            ("extension", [self._continued(first, TAIL)]),
            ("next turn", [self._continued(first + reply, TAIL)]),
            # Sparse retention keeps a junction only once a request has left there.
            *(("branch", [self._continued(trunk, TAIL)]) for _ in range(2)),
        ]

    def _text(self, length: int) -> Tokens:
        return self.random.choices(self.words, k=length)

    def _passage(self, shared: int) -> slice:
        """The last tokens that a hit on a shared prefix of this length would cover."""
        end = max((shared - 1) // self.unit * self.unit, PASSAGE)
        return slice(end - PASSAGE, end)

    def _continued(self, prefix: Tokens, length: int) -> Tokens:
        """End by quoting the passage's start: a trained model then reads the rest."""
        cue = prefix[self._passage(len(prefix))][:CUE]
        return prefix + self._text(length - CUE) + cue

    def _cold(self, prompt: Tokens) -> Reply:
        return self.complete([prompt], STEPS, _salt())[0]


def _salt() -> str:
    """Not seeded: a second run must not hit what the first one cached."""
    return f"kvpatch-verify-{secrets.token_hex(16)}"
