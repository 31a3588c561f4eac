"""Faults in which a request goes on from another position than its KV or state."""

from typing import Any

from kvpatch.check.probes.registry import Inconclusive, Seen, fault
from kvpatch.check.probes.subject import OTHER, Subject, full, mamba, sliding
from kvpatch.sim.connectors import nixl
from kvpatch.sim.simulator import REPLY_TOKEN

PROMPT = 10


def _two_turns(engine: Subject, max_tokens: int, **sampling: Any) -> tuple[int, int]:
    """Return how far a session's first turn ran, and where its second resumes."""
    session = engine.add(range(PROMPT), max_tokens, resumable=True, sampling=sampling)
    engine.add_input(session, [OTHER] * 5, max_tokens, sampling=sampling)
    end = 0
    for _ in range(10):
        start = session.num_computed_tokens
        output = engine.step()
        if end and output.scheduled_new_reqs:
            return end, output.scheduled_new_reqs[0].num_computed_tokens
        end = max(end, start + output.total_num_scheduled_tokens)
    raise Inconclusive("the session's second turn never starts")


@fault("session-overrun-state", needs="STREAMING MAMBA", incidental="OVERLAP DRAFTER")
def session_overruns_state() -> Seen:
    """A streaming-input session goes on from a Mamba state that has taken in its
    stop token or its drafts: wrong KV."""
    groups = full(16), mamba(16)
    overlapped = Subject(*groups, async_scheduling=True)
    turns = (
        _two_turns(overlapped, max_tokens=8, stop_token_ids=[REPLY_TOKEN]),
        _two_turns(Subject(*groups, spec_tokens=2), max_tokens=3),
    )
    for end, resumed in turns:
        if 0 < resumed < end:
            return True, f"a turn resumes at {resumed} from a step that ran to {end}"
    return False, "no turn resumes from a step that ran past it"


@fault("session-turn-end", needs="STREAMING", incidental="DRAFTER")
def session_keeps_drafts() -> Seen:
    """A streaming-input session takes the KV of drafts past a turn's end for that
    of its next input: wrong KV."""
    _, resumed = _two_turns(Subject(full(16), spec_tokens=4), max_tokens=2)
    kept = PROMPT + 1
    return resumed > kept, f"a session that keeps {kept} tokens resumes at {resumed}"


@fault("mamba-split-grid", needs="CACHING MAMBA", incidental="WINDOW PARTIAL")
def mamba_wrong_state_after_preemption() -> Seen:
    """Beside a group of smaller pages, a request that is computed again caches a
    Mamba state under the wrong position: wrong KV."""
    engine = Subject(full(16), mamba(64), sliding(64, 100), max_batched_tokens=80)
    request = engine.request(range(140), max_tokens=40)
    request.append_output_token_ids([REPLY_TOKEN] * 30)  # As after a preemption.
    engine.scheduler.add_request(request)
    engine.drain()
    hit = engine.lookup([*range(128), OTHER])
    is_wrong = hit > 0 and hit not in engine.chunk_ends
    return is_wrong, f"a hit at {hit}, where {'no' if is_wrong else 'a'} step ended"


@fault(
    "position-store-states",
    needs="CACHING MAMBA OTHER_CONNECTOR",
    incidental="NIXL PARTIAL",
)
def slot_holds_other_state() -> Seen:
    """A slot of Mamba's block table holds another state than its block's last, which
    a connector such as LMCache then stores: wrong KV."""
    engine = Subject(
        full(16),
        mamba(16),
        unit=4,
        mamba_checkpoints=True,
        connect=nixl(stores_by_position=True),
    )
    for length in (42, 75):
        request = engine.add(range(length), max_tokens=2)
        while request.num_computed_tokens < length:
            engine.step()
        table = engine.manager.get_block_ids(request.request_id)[1]
        ends = {16 * (column + 1) for column, block in enumerate(table[:-1]) if block}
        if wrong := ends - engine.chunk_ends:
            return True, f"the slot for {min(wrong)} tokens holds another state"
        engine.drain()
    return False, "each slot holds the state at its block's end"
