"""A subscriber to the engine's KV events, over ZMQ on loopback, predicts its hits."""

from contextlib import closing

import pytest
import router
from cold_and_warm import PIN, UNIT, Client, promised

from rig.stack.engine import Stack

pytestmark = pytest.mark.slow

PAGE = 128
LENGTH = 2 * PAGE + 104


class Routed:
    """An engine with two routers. The deaf one is the control: it hears no eviction."""

    def __init__(self, engine, subscriber, unit):
        self.engine, self.subscriber = engine, subscriber
        self.client = Client(engine, "events")
        self.router, self.deaf = (router.Router(PAGE, unit) for _ in range(2))
        # A publisher drops what it sends before the subscription has reached it.
        while not subscriber.socket.poll(100):
            self.client.send(self.client.text(PAGE + 1), max_tokens=1)
        engine.forget()
        self.client.send(self.client.text(1), max_tokens=1)  # A step publishes that.
        list(self.events())

    def events(self):
        return self.subscriber.events_until(self.engine.counters()["event_batches"])

    def send(self, prompt):
        """Return the hit, the router's prediction and the control's."""
        for event in self.events():
            self.router.take(event)
            if event["type"] != "BlockRemoved":
                self.deaf.take(event)
        (reply,) = self.engine.generate([prompt])
        routers = self.router, self.deaf
        return reply.cached_tokens, *(its.predict(prompt) for its in routers)


@pytest.fixture(scope="module", params=[UNIT, None] if PIN != "0.28.0" else [])
def unit(request):
    return request.param


@pytest.fixture(scope="module")
def routed(start, unit):
    """The model has Mamba, sliding and full groups, in a pool of a few prompts."""
    with closing(router.Subscriber()) as subscriber:
        events = {"enable_kv_cache_events": True, "endpoint": subscriber.endpoint}
        with start(
            "lfm3",
            kind=Stack,
            variables={"PYTHONHASHSEED": router.SEED},
            kv_events_config=events,
            prefix_match_unit=unit,
            num_gpu_blocks_override=40,
            **router.OPTIONS,
        ) as engine:
            yield Routed(engine, subscriber, unit or PAGE)
            assert engine.addresses() == {"127.0.0.1"}


def test_each_hit_of_a_conversation_is_predicted(routed, unit):
    prompt = routed.client.text(LENGTH)
    assert routed.send(prompt)[:2] == (0, 0)
    for added in (0, 48, PAGE, 0):
        earlier = len(prompt)
        prompt = prompt + routed.client.text(added)
        hit, predicted, _ = routed.send(prompt)
        assert hit in promised(earlier, unit or PAGE)
        assert predicted == hit


def test_a_branch_hits_at_least_what_is_predicted(routed):
    """A hit inside a block may rest on a longer key, which events can't show."""
    prompt = routed.client.text(LENGTH)
    routed.send(prompt)
    for shared in (LENGTH - 8, 2 * PAGE + 40, 2 * PAGE + 40, PAGE + 5, PAGE + 5):
        branch = prompt[:shared] + routed.client.other_than(prompt[shared:], 30)
        hit, predicted, _ = routed.send(branch)
        assert hit - hit % PAGE <= predicted <= hit


def test_evictions_are_predicted_only_by_who_hears_them(routed):
    prompts = [routed.client.text(LENGTH) for _ in range(10)]
    for prompt in prompts:
        routed.send(prompt)
    hits, predicted, by_the_deaf = zip(*map(routed.send, prompts[::-1]), strict=True)
    assert hits[0] > hits[-1] == 0
    assert predicted == hits
    assert by_the_deaf[-1] > 0
