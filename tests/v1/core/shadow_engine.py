"""The simulator with the shadow worker, and the kinds of request that tests send."""

import functools
import random

from shadow_worker import VOCAB, ShadowWorker
from vllm.v1.request import RequestStatus

from kvpatch.sim import Simulator, as_built

STOP_TOKENS = range(0, VOCAB, 8)


def text(length, seed=0):
    """Tokens that no other seed's text, and no reply, starts with."""
    rng = random.Random(seed)
    return [rng.randrange(VOCAB, 1 << 30) for _ in range(length)]


def dropped_tokens(layout):
    """How far below its match a fine-grained hit ends."""
    return (layout.unit or 0) * as_built(layout).eagle_drop


class ShadowEngine(Simulator):
    def __init__(self, layout, connector=None, seed=0, **options):
        worker = functools.partial(ShadowWorker, seed=seed)
        super().__init__(layout, worker, connector=connector, **options)
        if connector:
            self.scheduler.connector.layout = self.layout
        self.requests = {}
        self.admitted_at = {}

    def add(self, prompt, max_tokens=1, offer=None, stops_early=False):
        sampling = {"stop_token_ids": list(STOP_TOKENS) * stops_early}
        # A newcomer displaces the rest.
        priority = -len(self.requests)
        request = self.request(prompt, max_tokens, sampling=sampling, priority=priority)
        self.requests[request.request_id] = request
        if offer:
            self.scheduler.connector.offers[request.request_id] = offer
        self.scheduler.add_request(request)
        return request

    def step(self):
        output = super().step()
        for name in output.num_scheduled_tokens:
            self.admitted_at.setdefault(name, self.num_steps)
        return output

    def drain(self, until=None):
        """Once every request has finished, no block may stay allocated."""
        super().drain(until)
        if not until:
            leaked = [b for b in self.pool.blocks if b.ref_cnt and not b.is_null]
            assert not leaked, f"leaked blocks {[b.block_id for b in leaked]}"
            assert self.pool.get_num_free_blocks() == self.layout.num_blocks - 1

    def burst(self, prompts, max_tokens=1):
        """Submits `prompts` in one step, runs them, and returns their hits."""
        requests = [self.add(prompt, max_tokens) for prompt in prompts]
        self.drain()
        return [self.hits[request.request_id] for request in requests]

    def stream(self, prompts, max_tokens):
        """Runs a streaming-input session, and returns its tokens after each input."""
        updates = [self.request(p, max_tokens, resumable=True) for p in prompts]
        session, turns = updates[0], []
        self.requests[session.request_id] = session
        paused = RequestStatus.WAITING_FOR_STREAMING_REQ
        for update in updates:
            update.request_id = session.request_id
            self.scheduler.add_request(update)
            self.drain(until=lambda: session.status == paused)
            turns.append(list(session.all_token_ids))
        self.abort(session)
        return turns

    def chat(self, prompt, max_tokens):
        """Runs one turn, and returns its hit and the prompt with the reply."""
        request = self.add(prompt, max_tokens)
        self.drain()
        return self.hits[request.request_id], list(request.all_token_ids)
