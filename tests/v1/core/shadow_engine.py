"""The engine's step loop around the real scheduler and the shadow worker."""

import functools
import itertools
import random
from collections import deque

from shadow_worker import VOCAB, ShadowWorker
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import RequestStatus

from rig.adapter import scheduling

MAX_STEPS_WITHOUT_A_TOKEN = 500
STOP_TOKENS = range(0, VOCAB, 8)


class Stalled(AssertionError):
    pass


def text(length, seed=0):
    """Tokens that no other seed's text, and no reply, starts with."""
    rng = random.Random(seed)
    return [rng.randrange(VOCAB, 1 << 30) for _ in range(length)]


class ShadowEngine:
    def __init__(self, layout, connector=None, seed=0):
        self.layout = layout = scheduling.as_built(layout)
        self.scheduler = scheduling.make_scheduler(layout, connector)
        if connector:
            self.scheduler.connector.layout = layout
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.hasher = scheduling.block_hasher(self.scheduler)
        checkpoint_at = functools.partial(scheduling.mamba_checkpoint, self.scheduler)
        self.worker = ShadowWorker(layout, checkpoint_at, seed)
        self.in_flight = deque()
        self.names = map(str, itertools.count())
        self.requests = {}
        self.hits = {}
        self.admitted_at = {}
        self.num_steps = 0

    def add(self, prompt, max_tokens=1, offer=None, stops_early=False):
        name = next(self.names)
        self.requests[name] = scheduling.make_request(
            name, prompt, max_tokens, self.hasher, STOP_TOKENS if stops_early else ()
        )
        self.requests[name].priority = -int(name)  # A newcomer displaces the rest.
        if offer:
            self.scheduler.connector.offers[name] = offer
        self.scheduler.add_request(self.requests[name])
        return name

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def step(self):
        self.num_steps += 1
        output = self.scheduler.schedule()
        for name, _, hit, _ in scheduling.admitted(output):
            self.hits.setdefault(name, hit)
            self.admitted_at.setdefault(name, self.num_steps)
        self.in_flight.append((output, self.worker.execute(output)))
        while len(self.in_flight) > self.layout.async_scheduling:
            self.deliver()

    def deliver(self):
        output, result = self.in_flight.popleft()
        self.scheduler.update_from_output(output, result)
        if self.layout.spec_tokens and not self.layout.async_scheduling:
            drafts = [[0] * self.layout.spec_tokens for _ in result.req_ids]
            self.scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, drafts))

    def drain(self):
        """Runs until every request has finished; no block may stay allocated."""
        tokens, last_token_at = 0, self.num_steps
        while self.scheduler.requests:
            self.step()
            if (total := sum(r.num_tokens for r in self.requests.values())) > tokens:
                tokens, last_token_at = total, self.num_steps
            if self.num_steps - last_token_at > MAX_STEPS_WITHOUT_A_TOKEN:
                raise Stalled(f"requests {list(self.scheduler.requests)} are stuck")
        while self.in_flight:
            self.deliver()
        leaked = [b.block_id for b in self.pool.blocks if b.ref_cnt and not b.is_null]
        assert not leaked, f"leaked blocks {leaked}"
        assert self.pool.get_num_free_blocks() == self.layout.num_blocks - 1

    def burst(self, prompts, max_tokens=1):
        """Submits `prompts` in one step, runs them, and returns their hits."""
        names = [self.add(prompt, max_tokens) for prompt in prompts]
        self.drain()
        return [self.hits[name] for name in names]

    def hit(self, prompt, max_tokens=1):
        return self.burst([prompt], max_tokens)[0]

    def stream(self, prompts, max_tokens):
        """Runs a streaming-input session, and returns its tokens after each input."""
        name, turns = next(self.names), []
        for prompt in prompts:
            update = scheduling.make_request(name, prompt, max_tokens, self.hasher)
            update.resumable = True
            session = self.requests.setdefault(name, update)
            self.scheduler.add_request(update)
            for _ in range(MAX_STEPS_WITHOUT_A_TOKEN):
                if session.status == RequestStatus.WAITING_FOR_STREAMING_REQ:
                    break
                self.step()
            else:
                raise Stalled(f"session {name} is stuck")
            turns.append(list(session.all_token_ids))
        self.abort(name)
        return turns

    def chat(self, prompt, max_tokens):
        """Runs one turn, and returns its hit and the prompt with the reply."""
        name = self.add(prompt, max_tokens)
        self.drain()
        return self.hits[name], list(self.requests[name].all_token_ids)
