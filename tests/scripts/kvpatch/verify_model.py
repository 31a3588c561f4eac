"""A simulated vLLM for `verify`, whose logprobs follow from the context."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass

from kvpatch.verify.script import Reply, new_salt

BLOCK, UNIT = 64, 16


@dataclass
class Hit:
    tokens: int
    engine: int
    is_from_this_step: bool
    """An earlier prompt of the same call computes it."""


class Model:
    """Tests change the attributes."""

    engines = 1
    caches = salted = takes_rank = True
    noise = 0.0
    """The deviation of every logprob."""
    odd_share, odd_size = 0.0, 0.0
    """So many requests round otherwise, by so much. Their hits inherit it."""

    def __init__(self, seed=0, **attributes):
        self.random = random.Random(seed)
        self.cache = defaultdict(list)
        self.calls = []
        self.turn = 0
        vars(self).update(attributes)

    def error_after(self, hit):
        """Return what a fault adds to the logprobs."""
        return 0

    def noise_at(self, length):
        return self.noise

    def complete(self, prompts, count, salt, engine=0):
        self.calls.append(prompts)
        call = object()
        return [self._reply(prompt, count, salt, engine, call) for prompt in prompts]

    def cold(self, prompts, count, engine=0):
        return [self.complete([p], count, new_salt(), engine)[0] for p in prompts]

    def _reply(self, prompt, count, salt, engine, call):
        if not self.takes_rank:  # On an idle server, vLLM's balancer takes turns.
            engine, self.turn = self.turn % self.engines, self.turn + 1
        known = self.cache[engine, self.salted and salt]
        hit, rounding, writer = 0, 0.0, None
        for context, its_rounding, its_call in known if self.caches else ():
            if (shared := _shared_units(prompt[:-1], context)) > hit:
                hit, rounding, writer = shared, its_rounding, its_call
        if self.random.random() < self.odd_share:
            rounding += self.odd_size * self.random.uniform(0.5, 1.5)
        error = self.error_after(Hit(hit, engine, writer is call)) if hit else 0

        reply, state, noise = Reply(hit=hit), sum(prompt), self.noise_at(len(prompt))
        for _ in range(count):
            offset = 3 * math.sin(state) - 5 - rounding - error
            values = (offset - rank / 1024 for rank in range(3))
            noisy = (self.random.gauss(v, noise) if noise else v for v in values)
            reply.logprobs.append(dict(zip("abc", noisy, strict=True)))
            reply.tokens.append(state % 499 + 1)
            state += reply.tokens[-1]
        known.append((prompt + reply.tokens[:-1], rounding, call))
        return reply


def _shared_units(one, other):
    for start in range(0, len(one) + 1, UNIT):
        unit = one[start : start + UNIT]
        if len(unit) < UNIT or unit != other[start : start + UNIT]:
            return start
