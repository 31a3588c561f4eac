"""Streaming-input sessions, among requests that share their text."""

import functools
from dataclasses import dataclass, replace

from families import Family
from scenarios import (
    MAX_PROMPT,
    MAX_REPLY,
    Scenario,
    random_layout,
    random_tier,
    startable,
    with_a_known_drafter,
)
from shadow_engine import ShadowEngine, reply, text

from kvpatch.sim import as_built, min_blocks


@dataclass
class Session:
    name: str
    max_tokens: int
    tokens: list
    """With the last sampled token, which the next input replaces."""


def next_input(rng, session, prompt=()):
    """Returns the call that sends it, and notes the tokens that it will leave."""
    length = rng.choice([1, rng.randint(1, 8), rng.randint(1, 40)])
    new = [*prompt, *text(length, seed=rng.randint(0, 1 << 20))]
    turn = {"stops_early": rng.choice([False, True, True])}
    whole = session.tokens[:-1] + new
    session.tokens = whole + reply(whole, session.max_tokens, **turn)
    turn |= {"name": session.name, "prompt": new, "max_tokens": session.max_tokens}
    return "feed", turn


def shared_text(rng, earlier):
    """What a session held, whole or cut short."""
    tokens = rng.choice(earlier)
    return tokens[: rng.choice([None, -1, rng.randint(1, len(tokens))])]


def random_script(rng, max_open, has_tier):
    """Inputs come in mid-reply or after a pause, and so does a session's end."""
    script, sessions, earlier = [], [], []
    for count in range(rng.randint(6, 24)):
        if len(sessions) < max_open and not (sessions and rng.randint(0, 3)):
            max_tokens = rng.choice([1, rng.randint(1, MAX_REPLY), MAX_REPLY])
            sessions.append(session := Session(f"s{count}", max_tokens, []))
            start = shared_text(rng, earlier)[:60] if earlier else []
            script.append(next_input(rng, session, start))
        else:
            session = rng.choice(sessions)
            script.append(next_input(rng, session))
        earlier.append(session.tokens)
        if rng.randint(0, 2):
            state = {"name": session.name, "tokens": session.tokens}
            script.append(("await_input", state))
        script.append(("run", {"num_steps": rng.choice([0, 0, 1, 2, 5])}))
        if not rng.randint(0, 1 if has_tier else 5):
            script.append(("evict_free", {"every": rng.choice([1, 1, 3])}))
        if not rng.randint(0, 2):
            more = text(rng.randint(0, 20), seed=rng.randint(0, 1 << 20))
            prompt = (shared_text(rng, earlier) + more)[:MAX_PROMPT]
            script.append(("add", {"prompt": prompt, "max_tokens": rng.randint(1, 8)}))
        if len(session.tokens) > MAX_PROMPT - 40 or not rng.randint(0, 9):
            sessions.remove(session)
            end = rng.choice(["close", "close", "abort_at"])
            script.append((end, {"name": session.name}))
    return script + [("close", {"name": session.name}) for session in sessions]


def random_streaming_scenario(rng, seed):
    layout = random_layout(rng)
    layout = replace(
        layout,
        unit=rng.choice([None, layout.unit]),
        async_scheduling=rng.choice([False, True, True]),
        retention=rng.choice([0, 0, None]),
        priority=not rng.randint(0, 5),
    )
    tier = {} if rng.randint(0, 3) else random_tier(rng)
    if tier:  # Beside a connector, a release that has the EAGLE drop uses it.
        layout = startable(as_built(replace(layout, eagle_drop=True)))
        layout = with_a_known_drafter(startable(layout, **tier), tier)
    layout, max_open = startable(layout), rng.randint(1, 3)
    if rng.randint(0, 1):  # Every open session fits, and one request beside them.
        layout = replace(layout, num_blocks=min_blocks(layout) * (max_open + 1))
    script = random_script(rng, max_open, has_tier=bool(tier))
    engine = functools.partial(ShadowEngine, checks_lookahead=False)
    return Scenario(layout, seed=seed, script=script, engine=engine, **tier)


FAMILIES = (Family("streaming", 10_000_000, random_streaming_scenario, 60),)
