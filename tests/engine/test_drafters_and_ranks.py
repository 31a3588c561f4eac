"""On the GPU's runner, target and drafter compute the same warm as cold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
from cold_and_warm import CLEARLY_WRONG, NEW_TOKENS, PIN, UNIT, Client, promised

from rig import models
from rig.engine import TOLERANCE
from rig.stack import drafters
from rig.stack.engine import Fault, Stack

PAGE = 128


@dataclass(frozen=True)
class Layout:
    model: str
    drafter: Callable
    options: dict = field(default_factory=dict)
    pages: frozenset = frozenset({PAGE})


LAYOUTS = {
    "dflash": Layout("nemotronh", drafters.dflash),
    "dflash-exports": Layout("nemotronh", drafters.dflash, {"exports": True}),
    "dflash-unequal": Layout(
        "nemotronh", partial(drafters.dflash, kv_heads=4), pages={PAGE, 2 * PAGE}
    ),
    "eagle3": Layout("llama_swa", drafters.eagle3),
    "mtp": Layout("nemotronh", drafters.mtp),
    "tp2": Layout("nemotronh", drafters.dflash, {"tensor_parallel_size": 2}),
    # Stock refuses DFlash on Nemotron-H with several stages.
    "pp2": Layout("nemotronh", drafters.mtp, {"pipeline_parallel_size": 2}),
}
if PIN == "0.28.0":
    LAYOUTS = {name: LAYOUTS[name] for name in ("dflash", "eagle3")}


def setups():
    for name in LAYOUTS:
        for unit in (UNIT, None):
            marks = () if (name, unit) == ("dflash", UNIT) else pytest.mark.slow
            yield pytest.param((name, unit), id=f"{name}-{unit}", marks=marks)


@pytest.fixture(scope="module", params=setups())
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def engine(setup, start):
    name, unit = setup
    layout = LAYOUTS[name]
    model = models.build(layout.model)
    if layout.drafter is drafters.mtp:
        model = drafters.with_mtp_layer(model)
    options = {"speculative_config": layout.drafter(), "prefix_match_unit": unit}
    with start(model, kind=Stack, **options, **layout.options) as engine:
        assert set(engine.pages()) == layout.pages
        yield engine
        assert engine.addresses() <= {"127.0.0.1"}
        # vLLM only logs an error on a rank that gives no output.
        assert "WorkerProc hit an exception" not in engine.log()


@pytest.fixture
def client(engine, request):
    return Client(engine, request.node.originalname)


@pytest.fixture
def near(setup):
    name, unit = setup
    return partial(promised, grain=unit or max(LAYOUTS[name].pages), drafter=True)


def test_resend_and_extension_in_one_step(client, near):
    prompt = client.text(360)
    reply = client.send(prompt, max_tokens=1)
    again, longer = client.hits(prompt, prompt + client.other_than(reply, 40))
    assert again in near(360, up_to=359)
    assert longer in near(360)
    assert client.cold(prompt).drafts


def test_next_turn_after_drafts_accepted_and_rejected(engine, client, near):
    prompt = client.text(4 * PAGE - 10)
    before = engine.counters()
    (reply,) = engine.generate([prompt], max_tokens=20)  # It crosses a page.
    during = engine.counters() - before
    assert during["async_steps"]
    accepted = during["spec_decode_num_accepted_tokens"]
    assert 0 < accepted < during["spec_decode_num_draft_tokens"]

    # No rejected draft is left in the state: a plain prefill ends as the reply did.
    history = prompt + reply.tokens
    (last,) = engine.cold(history[:-1]).logprobs
    assert last == pytest.approx(reply.logprobs[-1], abs=TOLERANCE)

    hit = client.hit(history + client.text(30))
    assert hit in near(len(prompt), up_to=len(history) - 1)


@pytest.mark.patch("mamba-unit-blocks")
def test_a_reply_is_reused_to_its_last_unit(setup, client, near):
    name, unit = setup
    history = client.text(2 * PAGE + 20)
    asked = len(history)
    history += client.send(history, max_tokens=2 * UNIT)
    is_promised = unit and LAYOUTS[name].model == "nemotronh"
    least = len(history) if is_promised else asked
    assert client.hit(history + client.text(20)) in near(least, up_to=len(history))


def test_branches_and_a_cold_burst(client):
    """Where these hit is the policy's choice. Only the output is promised."""
    prompt = client.text(330)
    assert client.hits(prompt, prompt + client.text(20))[0] == 0
    for shared in (290, 290, 324):
        branch = prompt[:shared] + client.other_than(prompt[shared:], 30)
        assert client.hit(branch) <= shared


def errors_with(fault, engine, client):
    """Return how far a resend is from cold, in the target and in the drafter."""
    prompt = client.text(360)
    engine.set_fault(fault)
    try:
        client.send(prompt, max_tokens=1)
        (warm,) = engine.generate([prompt], NEW_TOKENS)
    finally:
        engine.set_fault(None)
    cold = engine.cold(prompt, NEW_TOKENS)
    # Later tokens may be accepted drafts, which a wrong drafter changes.
    first_token = zip(warm.logprobs[0], cold.logprobs[0], strict=True)
    return max(abs(a - b) for a, b in first_token), warm.draft_distance(cold)


def test_the_controls_give_wrong_output(setup, engine, client):
    name, unit = setup
    if name == "dflash-exports":
        engine.forget()  # After a branch below a tip, the policy stops there instead.
        assert min(errors_with(Fault.LOST_EXPORTS, engine, client)) > CLEARLY_WRONG
    # Only a hit inside a page is copied.
    errors = errors_with(Fault.LOST_COPIES, engine, client)
    assert min(errors) > CLEARLY_WRONG if unit else max(errors) <= TOLERANCE
    if name == "dflash" and unit:
        target, drafter = errors_with(Fault.LOST_DRAFTER_COPIES, engine, client)
        assert target <= TOLERANCE
        assert drafter > CLEARLY_WRONG
