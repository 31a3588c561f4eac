"""A streaming-input session beside Mamba, whose first turn ends on a stop token."""

import copy
import itertools
import uuid

import pytest
from cold_and_warm import CLEARLY_WRONG, NEW_TOKENS, PIN, Client, assert_same

from rig import trees
from rig.engine import TOP_LOGPROBS, Reply, top_logprobs
from rig.stack.engine import Stack, StackHost

pytestmark = pytest.mark.slow
LIMIT = NEW_TOKENS + 3


def answer(engine, name, prompt, max_tokens, stop_tokens):
    """Send one input as AsyncLLM does, and return the reply to it."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    params = SamplingParams(
        temperature=0,
        max_tokens=max_tokens,
        ignore_eos=True,
        stop_token_ids=stop_tokens,
        logprobs=TOP_LOGPROBS,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
    request = engine.input_processor.process_inputs(
        name, {"prompt_token_ids": prompt}, params, ("generate",), resumable=True
    )
    request.external_req_id = name
    # Both sides extend the prompt in place, and in a server each has its own.
    engine.output_processor.add_request(copy.deepcopy(request), None)
    engine.engine_core.add_request(request)
    parts, steps = [], itertools.count()
    while not (parts and parts[-1].finish_reason):
        assert next(steps) < 100, "the turn never ends"
        parts += [output.outputs[0] for output in engine.step()]
    logprobs = [
        top_logprobs([entry.logprob for entry in step.values()])
        for part in parts
        for step in part.logprobs
    ]
    return Reply([token for part in parts for token in part.token_ids], logprobs, 0, 0)


class SessionHost(StackHost):
    def session(self, *turns):
        """Each turn is (tokens, max_tokens, stop tokens)."""
        name = uuid.uuid4().hex
        replies = [answer(self.engine, name, *turn) for turn in turns]
        self.engine.abort_request([name])
        return replies


class SessionStack(Stack):
    host = SessionHost


def second_turn(start, tree):
    """Return its reply in a session, and that to the same text from nothing."""
    options = {"tree": tree, "kind": SessionStack, "async_scheduling": True}
    with start("nemotronh", **options) as engine:
        client = Client(engine, "session")
        first, second = client.text(150), client.text(5)
        *kept, stop = client.cold(first).tokens
        assert stop not in kept
        # On 0.28.0 the first turn's limit holds for every turn.
        ended, warm = engine.session((first, LIMIT, [stop]), (second, LIMIT, []))
        assert ended.tokens == [*kept, stop]
        assert engine.counters()["async_steps"]
        return warm, engine.cold(first + kept + second, LIMIT)


def test_the_next_turn_gives_the_cold_output(start, tree):
    assert_same(*second_turn(start, tree))


@pytest.mark.skipif(PIN == "0.28.0", reason="its turns keep their stop token")
def test_stock_goes_on_from_a_state_that_has_the_stop_token(start, pin):
    warm, cold = second_turn(start, trees.stock(pin))
    assert warm.distance(cold) > CLEARLY_WRONG
