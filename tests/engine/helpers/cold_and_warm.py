"""Compares what an engine says from its cache with what it says from nothing."""

import os
import random
from pathlib import Path

from rig import overlay, trees
from rig.engine import TOLERANCE
from rig.models import VOCABULARY

PIN = trees.pin_of(Path(os.environ[overlay.TREE_VARIABLE])).version
UNIT = 16
CLEARLY_WRONG = 100 * TOLERANCE
# The later tokens read the page that the first one wrote after the hit.
NEW_TOKENS = 3


def assert_same(warm, cold):
    distance = warm.distance(cold)
    assert distance <= TOLERANCE, f"{distance=} after {warm.cached_tokens=}"
    assert warm.tokens == cold.tokens
    if getattr(cold, "drafts", None):
        in_drafter = warm.draft_distance(cold)
        assert in_drafter <= TOLERANCE, f"{in_drafter=} after {warm.cached_tokens=}"


def promised(length, grain, *, drafter=False, up_to=None):
    """Return the hits that a prompt may get from an earlier one of this length.

    Keep `length` a few tokens past a multiple of `grain`: EAGLE's hashes look ahead.
    """
    least = (length - 1) // grain * grain
    if drafter and PIN == "0.28.0":
        least -= grain  # That release recomputes one unit for the drafter.
    return range(least, (up_to or length) + 1)


class Client:
    """One test's traffic. Its prompts are its own, so tests can share an engine."""

    def __init__(self, engine, seed):
        self.engine = engine
        self.random = random.Random(seed)
        self.cold_replies = {}

    def text(self, length):
        return self.random.choices(range(3, VOCABULARY), k=length)

    def other_than(self, tokens, length):
        """Return text whose first token is not the first of `tokens`."""
        while (text := self.text(length))[0] == tokens[0]:
            pass
        return text

    def send(self, prompt, max_tokens=NEW_TOKENS):
        """Put a prompt in the cache, and return the reply's tokens."""
        return self.engine.generate([prompt], max_tokens)[0].tokens

    def compare(self, *prompts):
        """Send prompts together; return each warm reply with its cold twin."""
        warm = self.engine.generate(prompts, NEW_TOKENS)
        return [(w, self.cold(p)) for w, p in zip(warm, prompts, strict=True)]

    def cold(self, prompt):
        key = tuple(prompt)
        if key not in self.cold_replies:
            self.cold_replies[key] = self.engine.cold(prompt, NEW_TOKENS)
            assert self.cold_replies[key].cached_tokens == 0
        return self.cold_replies[key]

    def hits(self, *prompts):
        """Send prompts together, require cold output, and return the hits."""
        pairs = self.compare(*prompts)
        for warm, cold in pairs:
            assert len(warm.logprobs) == NEW_TOKENS
            assert_same(warm, cold)
        return [warm.cached_tokens for warm, _ in pairs]

    def hit(self, prompt):
        return self.hits(prompt)[0]

    def distances(self, *prompts):
        return [warm.distance(cold) for warm, cold in self.compare(*prompts)]
