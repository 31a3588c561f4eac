"""What comes back from the CPU tier gives the cold output, on the GPU's runner."""

from dataclasses import dataclass

import pytest
from cold_and_warm import CLEARLY_WRONG, PIN, UNIT, Client, assert_same, promised

from rig import trees
from rig.stack import drafters
from rig.stack.engine import Fault, Stack, offloading

PAGE = 128
CONNECTORS = {
    "async": offloading(),
    "sync": offloading(sync_load_budget_bytes=1 << 30),
    "simple": offloading("SimpleCPUOffloadConnector"),
}
PAGES = 4 if PIN == "0.28.0" else 3  # See Setup.hits.
LENGTH = PAGES * PAGE + 40
# Room to run two requests of that length, and to cache about three.
TIGHT = {"num_gpu_blocks_override": 28, "max_model_len": (PAGES + 2) * PAGE}


@dataclass(frozen=True)
class Setup:
    connector: str
    model: str
    unit: int | None

    @property
    def dflash(self):
        return self.model != "gemma3"

    @property
    def hits(self):
        """What a prompt may hit after one of LENGTH has left the device."""
        hits = promised(LENGTH, PAGE, drafter=self.dflash)
        if (PIN, self.connector, self.dflash) == ("0.28.0", "async", True):
            # That connector drops a page for the drafter twice, as on stock.
            return range(hits.start - PAGE, hits.stop)
        return hits

    @property
    def reply(self):
        """Simple offload on 0.28.0 stores a block only while its request goes on."""
        return 12 if (PIN, self.connector) == ("0.28.0", "simple") else 1

    def __str__(self):
        return f"{self.connector}-{self.model}-{self.unit}"


# The first runs by default. Mamba's states are never loaded synchronously.
LAYOUTS = [("async", "nemotronh"), ("sync", "llama_swa"), ("simple", "nemotronh")]
if PIN == "0.28.0":
    del LAYOUTS[1]  # That release has no synchronous loads.
SETUPS = [Setup(*layout, unit) for layout in LAYOUTS for unit in (UNIT, None)]
SETUPS += [Setup("async", "gemma3", UNIT)]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(setup, marks=pytest.mark.slow if number else ())
        for number, setup in enumerate(SETUPS)
    ],
    ids=str,
)
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def engine(setup, start):
    options = {"prefix_match_unit": setup.unit, **CONNECTORS[setup.connector], **TIGHT}
    if setup.dflash:
        options["speculative_config"] = drafters.dflash()
    with start(setup.model, kind=Stack, **options) as engine:
        assert set(engine.pages()) == {PAGE}
        yield engine


@pytest.fixture
def client(engine, request):
    return Client(engine, request.node.originalname)


def hits_and_loads(client, *prompts):
    """Require cold output. Return the hits, and how many tokens came from the CPU."""
    before = client.engine.counters()
    hits = client.hits(*prompts)
    return hits, (client.engine.counters() - before)["external_prefix_cache_hits"]


def test_evicted_prompts_come_back(setup, client):
    first, second, *others = (client.text(LENGTH) for _ in range(6))
    for prompt in (first, second, *others):
        client.send(prompt, setup.reply)
    hits, loaded = hits_and_loads(client, first, second + client.text(100))
    assert loaded == sum(hits)
    if setup.connector == "sync":
        assert client.engine.counters()["sync_loads"]
    for hit in hits:
        assert hit in setup.hits


def test_a_load_on_top_of_a_hit_on_the_device(setup, engine, client):
    trunk = client.text(PAGE + 40)
    prompt = trunk + client.text(LENGTH - len(trunk))
    client.send(prompt, setup.reply)
    engine.forget()
    client.send(trunk, max_tokens=1)
    (hit,), loaded = hits_and_loads(client, prompt + client.text(30))
    assert hit in setup.hits
    assert 0 < loaded <= hit
    # What the load left on the device is right too.
    assert client.hit(prompt) >= hit - hit % PAGE


def test_shorter_prompts_and_changed_endings(engine, client):
    """Where these hit is the policy's choice. Only the output is promised."""
    prompt = client.text(3 * PAGE + 2)
    client.send(prompt, max_tokens=1)
    for later in (prompt[:-4] + client.text(40), prompt[: 3 * PAGE]):
        engine.forget()
        (hit,), loaded = hits_and_loads(client, later)
        assert hit == loaded


@pytest.mark.patch("offload-needed-chunks")
def test_the_window_below_the_hit_is_stored(setup, engine, client):
    """It starts a page before the window below the prompt's end."""
    prompt = client.text(3 * PAGE + 100)
    client.send(prompt, max_tokens=1)
    engine.forget()
    assert client.hit(prompt) in promised(len(prompt), PAGE, drafter=setup.dflash)


@pytest.mark.patch("offload-window-tails")
def test_a_hit_from_the_cpu_lands_on_the_unit(setup, engine, client):
    prompt = client.text(3 * PAGE + 100)
    reply = client.send(prompt, max_tokens=1)
    for later in (prompt, prompt + client.other_than(reply, 60)):
        engine.forget()
        (hit,), loaded = hits_and_loads(client, later)
        assert loaded == hit
        assert hit in promised(len(prompt), setup.unit or PAGE)


@pytest.mark.patch("offload-resume-points")
def test_a_turn_that_replaces_the_last_tokens_comes_from_the_cpu(setup, engine, client):
    """Mamba keeps a state there only once a conversation has shown the need, and a
    window only in a prompt of 512 tokens or more."""
    lesson, prompt = (client.text(4 * PAGE + 2) for _ in range(2))
    for text in (lesson, lesson[:-4] + client.other_than(lesson[-4:], 40), prompt):
        client.send(text, max_tokens=1)
    later = prompt[:-4] + client.other_than(prompt[-4:], 40)
    engine.forget()
    (hit,), loaded = hits_and_loads(client, later)
    assert loaded == hit
    slack = len(prompt) - 64
    assert hit in promised(slack, setup.unit or PAGE, up_to=len(prompt) - 4)


@pytest.mark.patch("offload-unit-blocks")
def test_a_reply_is_reused_behind_the_tier(setup, client):
    history = client.text(2 * PAGE + 20)
    asked = len(history)
    history += client.send(history, max_tokens=UNIT)
    is_promised = setup.unit and setup.model == "nemotronh"
    least = len(history) if is_promised else asked
    hit = client.hit(history + client.text(20))
    assert hit in promised(least, setup.unit or PAGE, up_to=len(history))


@pytest.mark.slow
@pytest.mark.patch("offload-unit-blocks")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reply_comes_back_from_the_tier_beside_dflash(start, ranks):
    options = {"speculative_config": drafters.dflash(), "tensor_parallel_size": ranks}
    options |= offloading(offload_prompt_only=False)
    with start("nemotronh", kind=Stack, prefix_match_unit=UNIT, **options) as engine:
        client = Client(engine, "reply")
        history = client.text(3 * PAGE - 10)
        history += client.send(history, max_tokens=3 * UNIT)
        last_unit = (len(history) - 1) // UNIT * UNIT
        for kept, hit in ((history, last_unit), (history[:-UNIT], 3 * PAGE)):
            engine.forget()
            ending = client.other_than(history[len(kept) :] or [0], 20)
            assert hits_and_loads(client, kept + ending) == ([hit], hit)


def test_lost_loads_are_noticed(engine, client):
    prompt = client.text(LENGTH)
    for text in (prompt, *(client.text(LENGTH) for _ in range(3))):
        client.send(text, max_tokens=1)  # No free block is left with the prompt's KV.
    engine.forget()
    engine.set_fault(Fault.LOST_LOADS)
    try:
        (warm,) = engine.generate([prompt])
    finally:
        engine.set_fault(None)
    assert warm.distance(engine.cold(prompt)) > CLEARLY_WRONG


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["async", "simple"])
def test_preempted_requests_resume_from_the_tier(start, kind):
    options = {"prefix_match_unit": UNIT, **CONNECTORS[kind], **TIGHT}
    # A pool in which a preempted request's blocks leave the device.
    options["num_gpu_blocks_override"] = 18
    with start("nemotronh", kind=Stack, **options) as engine:
        client = Client(engine, "preempted")
        # Three fit, until their replies cross into another page.
        prompts = [client.text(3 * PAGE - 6) for _ in range(4)]
        for prompt, warm in zip(prompts, engine.generate(prompts, 10), strict=True):
            assert_same(warm, engine.cold(prompt, 10))
        counters = engine.counters()
    assert counters["num_preemptions"]
    assert counters["copies_from_cpu"]


def load_a_state_synchronously(start, tree):
    """Return the reply to a prompt whose Mamba state must be loaded, and cold's."""
    with start("nemotronh", tree=tree, kind=Stack, **CONNECTORS["sync"]) as engine:
        client = Client(engine, "sync")
        prompt = client.text(2 * PAGE + 4)
        client.send(prompt, max_tokens=1)
        engine.forget()
        ((warm, cold),) = client.compare(prompt + client.text(4))
    assert warm.cached_tokens == 2 * PAGE
    return warm, cold


@pytest.mark.patch("offload-sync-mamba-state")
def test_a_mamba_state_is_loaded_before_it_is_copied(start, tree):
    assert_same(*load_a_state_synchronously(start, tree))


@pytest.mark.slow
@pytest.mark.patch("offload-sync-mamba-state")
def test_stock_copies_a_mamba_state_before_it_is_loaded(start, pin):
    warm, cold = load_a_state_synchronously(start, trees.stock(pin))
    assert warm.distance(cold) > CLEARLY_WRONG
