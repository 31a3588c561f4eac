"""The simulator with the shadow worker, and the kinds of request that tests send."""

import functools
import itertools
import random
from typing import NamedTuple

from shadow_checks import Router, check_common_prefix, check_pool_is_free
from shadow_connector import OffloadConnector, StoreTransfers
from shadow_offload import OffloadTransfers
from shadow_worker import VOCAB, Sequence, ShadowWorker, WrongKV, admitted
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import RequestStatus

from kvpatch.sim import Simulator, as_built
from kvpatch.sim.connectors import offloads

PLACEHOLDER = VOCAB
STOP_TOKENS = range(0, VOCAB, 8)


def text(length, seed=0):
    """Tokens that no other seed's text, and no reply, starts with."""
    rng = random.Random(seed)
    return [rng.randrange(PLACEHOLDER + 1, 1 << 30) for _ in range(length)]


def image(length, seed=0):
    """An image's part of a prompt: a run of one negative number."""
    return [-1 - seed] * length


def placeholders(prompt):
    """The tokens that vLLM sees, which are the same for every image."""
    return [PLACEHOLDER if token < 0 else token for token in prompt]


def images_in(prompt):
    offset = 0
    for token, run in itertools.groupby(prompt):
        length = len(list(run))
        if token < 0:
            yield MultiModalFeatureSpec(
                data=None,
                modality="image",
                identifier=f"{token} {length}",
                mm_position=PlaceholderRange(offset, length),
            )
        offset += length


def reply(prompt, length, seed=0, stops_early=False):
    """What the shadow worker will answer."""
    seq = Sequence("", [], 0, seed=seed)
    seq.extend(placeholders(prompt))
    for _ in range(length):
        seq.sample()
        if stops_early and seq.tokens[-1] in STOP_TOKENS:
            break
    return seq.tokens[len(prompt) :]


def dropped_tokens(layout):
    """How far below its match a fine-grained hit ends."""
    return (layout.unit or 0) * as_built(layout).eagle_drop


class Step(NamedTuple):
    is_busy: bool
    tokens: dict
    admitted: list
    new_blocks: list
    copies: list
    preempted: set


class ShadowEngine(Simulator):
    def __init__(
        self, layout, connector=None, seed=0, checks_lookahead=True, **options
    ):
        worker = functools.partial(
            ShadowWorker, seed=seed, checks_lookahead=checks_lookahead
        )
        super().__init__(layout, worker, connector=connector, **options)
        if isinstance(self.scheduler.connector, OffloadConnector):
            self.scheduler.connector.layout = self.layout
            self.worker.transfers = StoreTransfers(self.worker)
        elif offloads(self.scheduler):
            self.worker.transfers = OffloadTransfers(self, self.worker.pages, seed)
        self.router = Router(self) if layout.kv_events else None
        self.every_request = []
        self.requests = {}
        self.admitted_at = {}
        self.split = set()
        self.trace = []
        self.schedule, self.scheduler.schedule = self.scheduler.schedule, self.observe

    def new_request(
        self, prompt, max_tokens=1, stops_early=False, seed=0, fields=None, **extra_args
    ):
        """`fields` are Request's."""
        sampling = {
            "stop_token_ids": list(STOP_TOKENS) * stops_early,
            "seed": seed,
            "extra_args": extra_args or None,
        }
        return self.request(
            placeholders(prompt),
            max_tokens,
            sampling=sampling,
            mm_features=list(images_in(prompt)) if min(prompt) < 0 else None,
            priority=-len(self.requests),  # A newcomer displaces the rest.
            **fields or {},
        )

    def add(self, prompt, max_tokens=1, offer=None, name=None, **arguments):
        request = self.new_request(prompt, max_tokens, **arguments)
        request.request_id = name or request.request_id
        self.requests[request.request_id] = request
        self.every_request.append(request)
        if offer:
            self.scheduler.connector.offers[request.request_id] = offer
        self.scheduler.add_request(request)
        return request

    def verify(self, check, *arguments):
        """Runs a check after whose failure the engine could go on."""
        check(*arguments)

    def observe(self):
        """Schedules a step, and looks at it before the worker answers."""
        is_busy, output = bool(self.scheduler.requests), self.schedule()
        self.verify(check_common_prefix, self.scheduler, output)
        tokens = dict(output.num_scheduled_tokens)
        new = [
            (name, hit, [list(table) for table in tables])
            for name, _, hit, tables in admitted(output)
        ]
        for name, hit, _ in new:
            if name not in self.admitted_at:
                self.admitted_at[name] = self.num_steps
                if hit + tokens[name] < self.requests[name].num_prompt_tokens:
                    self.split.add(name)
        self.trace.append(
            Step(
                is_busy,
                tokens,
                new,
                output.scheduled_cached_reqs.new_block_ids,
                [tuple(copy) for copy in output.kv_cache_block_copies or ()],
                set(output.preempted_req_ids or ()),
            )
        )
        return output

    def run(self, num_steps):
        """Takes so many steps, or fewer if nothing is left to do."""
        for _ in range(num_steps):
            self.step()
            if not self.scheduler.requests:
                break
        if self.router:
            self.verify(self.router.check)

    def drain(self, until=None):
        super().drain(until)
        if self.router:
            self.verify(self.router.check)
        if not until:
            check_pool_is_free(self.pool)

    def fill_pool(self):
        """Afterwards, requests are named and steps are counted as from the start."""
        self._names = (f"filler {index}" for index in itertools.count())
        super().fill_pool()
        self._names = map(str, itertools.count())
        self.trace.clear()
        self.split.clear()

    def abort_at(self, name, position=0):
        """A stop string or a disconnect, once a request has got so far."""
        request = self.requests[name]

        def is_due():
            has_started = name in self.hits or not position
            reached = min(request.num_computed_tokens + 1, request.num_tokens)
            return request.is_finished() or (has_started and reached >= position)

        self.drain(until=is_due)
        self.abort(request)

    def evict_every_fifth(self, first):
        cached = [block.block_id for block in self.pool.blocks if block.block_hash]
        self.pool.evict_blocks(set(cached[first::5]))

    def evict_free(self, every=1, first=0):
        """Forgets cached blocks that no request holds, as a busier pool would."""
        free = [b.block_id for b in self.pool.blocks if b.block_hash and not b.ref_cnt]
        self.pool.evict_blocks(set(free[first::every]))

    def reset_device_cache(self):
        self.drain()
        assert self.scheduler.reset_prefix_cache()

    def burst(self, prompts, max_tokens=1):
        """Submits `prompts` in one step, runs them, and returns their hits."""
        requests = [self.add(prompt, max_tokens) for prompt in prompts]
        self.drain()
        return [self.hits[request.request_id] for request in requests]

    def feed(self, name, prompt, max_tokens=1, **arguments):
        """Opens a streaming-input session, or sends it one more input."""
        arguments["fields"] = {"resumable": True}
        if name not in self.requests:
            return self.add(prompt, max_tokens, name=name, **arguments)
        update = self.new_request(prompt, max_tokens, **arguments)
        update.request_id = name
        self.scheduler.add_request(update)
        return self.requests[name]

    def await_input(self, name, tokens=None):
        """Runs until a session has answered every input. It should hold `tokens`."""
        session = self.requests[name]
        paused = RequestStatus.WAITING_FOR_STREAMING_REQ
        self.drain(until=lambda: session.status == paused)
        if tokens and list(session.all_token_ids) != tokens:
            raise WrongKV(f"session {name} holds other tokens than its turns give")

    def close(self, name):
        """Ends a session as its client does: after the inputs that it has sent."""
        last = self.new_request([0])
        last.request_id = name
        self.scheduler.add_request(last)

    def stream(self, prompts, max_tokens, **arguments):
        """Runs a streaming-input session, and returns its tokens after each input."""
        name, turns = next(self._names), []
        for prompt in prompts:
            session = self.feed(name, prompt, max_tokens, **arguments)
            self.await_input(name)
            turns.append(list(session.all_token_ids))
        self.close(name)
        return turns

    def chat(self, prompt, max_tokens):
        """Runs one turn, and returns its hit and the prompt with the reply."""
        request = self.add(prompt, max_tokens)
        self.drain()
        return self.hits[request.request_id], list(request.all_token_ids)
