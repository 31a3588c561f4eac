"""A completion's reply, and how far apart two of them are."""

from dataclasses import dataclass, field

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
