"""Every way to reuse a prefix gives the cold output, and the promised hit."""

import math
from dataclasses import dataclass, field

import pytest
from cold_and_warm import PIN, UNIT, Client

# Where a hit is promised to end, to within one unit (one page without a unit).
NOWHERE = "nowhere"
PROMPT_END = "at the end of the earlier prompt"
SHARED_END = "at the end of all that is shared"
LAST_PAGE = "at the end of the last whole page that is shared"

# Scenario -> the promise beside Mamba, without it, and without it on 0.28.0, which
# keeps no reply's end, and under sparse retention no spare window.
PROMISES = {
    "next turn": (PROMPT_END, SHARED_END, PROMPT_END),
    "changed ending": (LAST_PAGE, SHARED_END, LAST_PAGE),
    "branch": (NOWHERE, SHARED_END, NOWHERE),
}


@dataclass(frozen=True)
class Setup:
    model: str
    has_mamba: bool
    pages: set
    options: dict = field(default_factory=lambda: {"prefix_match_unit": UNIT})


# Small pages, prefill in chunks, and the retention that is not the pin's default.
UNUSUAL = {
    "prefix_match_unit": UNIT,
    "prefix_cache_retention_interval": 0 if PIN == "0.28.0" else None,
    "block_size": 64,
    "max_num_batched_tokens": 500,
    "max_num_seqs": 8,
}
SETUPS = {
    "gemma3": Setup("gemma3", False, {128}),
    "gemma3-no-unit": Setup("gemma3", False, {128}, {}),
    "gemma3-unusual": Setup("gemma3", False, {64}, UNUSUAL),
    "nemotronh_swa": Setup("nemotronh_swa", True, {256}),
    "nemotronh_swa-unusual": Setup("nemotronh_swa", True, {192}, UNUSUAL),
    "lfm3": Setup("lfm3", True, {128}),
}
QUICK = "gemma3", "nemotronh_swa"
if PIN == "0.28.0":
    del SETUPS["lfm3"]  # That release has no such model.


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in SETUPS
    ],
)
def setup(request):
    return SETUPS[request.param]


@pytest.fixture(scope="module")
def engine(setup, start):
    with start(setup.model, **setup.options) as engine:
        assert set(engine.pages()) == setup.pages
        yield engine


@pytest.fixture
def client(engine, request):
    return Client(engine, request.node.name)


@pytest.fixture
def near(setup):
    """Return the hits that end within one unit, or page, below `end`."""
    grain = setup.options.get("prefix_match_unit") or math.lcm(*setup.pages)

    def near(end, up_to=None):
        return range((end - 1) // grain * grain, (up_to or end) + 1)

    return near


@pytest.fixture
def promised(setup, near):
    """Return the hits that keep a scenario's promise and claim no more than is."""

    def promised(scenario, shared, prompt=None):
        beside_mamba, promise, lesser = PROMISES[scenario]
        if setup.has_mamba:
            promise = beside_mamba
        elif PIN == "0.28.0" and (scenario == "next turn" or setup.options is UNUSUAL):
            promise = lesser
        if promise == LAST_PAGE:
            return range(shared - shared % math.lcm(*setup.pages), shared + 1)
        end = {NOWHERE: 1, PROMPT_END: prompt, SHARED_END: shared}[promise]
        return near(end, up_to=shared)

    return promised


# Inside a unit; around a unit's end; around the end of a page.
@pytest.mark.parametrize("length", [1000, 591, 592, 593, 511, 512, 513])
def test_resend(client, near, length):
    prompt = client.text(length)
    client.send(prompt)
    assert client.hit(prompt) in near(length, up_to=length - 1)


@pytest.mark.parametrize(("length", "more"), [(1000, 120), (592, 1), (513, 300)])
def test_extension(client, near, length, more):
    prompt = client.text(length)
    reply = client.send(prompt)
    assert client.hit(prompt + client.other_than(reply, more)) in near(length)


def test_next_turn(client, promised):
    history = client.text(490)
    for _ in range(2):
        asked = len(history)
        # The first reply crosses a page. No KV exists for a reply's last token.
        history += client.send(history, max_tokens=45)
        shared = len(history) - 1
        history += client.text(30)
        assert client.hit(history) in promised("next turn", shared, prompt=asked)


@pytest.mark.patch("mamba-unit-blocks")
def test_a_reply_beside_mamba_is_reused_to_its_last_unit(setup, client, near):
    history = client.text(300)
    history += client.send(history, max_tokens=45)
    # Dense retention keeps Mamba's block at the page.
    least = 300 if setup.has_mamba and setup.options is UNUSUAL else len(history)
    assert client.hit(history + client.text(30)) in near(least, up_to=len(history))


def test_fork_leaves_the_shared_page_intact(client, near):
    trunk = client.text(600)
    reply = client.send(trunk)
    left, right = (trunk + client.other_than(reply, 150) for _ in range(2))
    assert client.hit(left) in near(600)
    assert client.hit(right) in near(600)
    assert client.hit(left) in near(750, up_to=749)
    assert client.hit(trunk) in near(600, up_to=599)


def test_burst_of_continuations(client, near):
    trunk = client.text(600)
    reply = client.send(trunk)
    twin, other = (trunk + client.other_than(reply, 400) for _ in range(2))
    first, second, third = client.hits(twin, twin, other)
    assert first in near(600)
    assert second in near(600, up_to=999)
    assert third in near(600)


def test_burst_of_resends(client, near):
    prompt = client.text(600)
    client.send(prompt)
    for hit in client.hits(prompt, prompt, prompt):
        assert hit in near(600, up_to=599)


def test_burst_with_nothing_cached(client, near):
    prompt = client.text(600)
    longer = prompt + client.text(50)
    assert client.hits(prompt, prompt, longer)[0] == 0
    assert client.hit(longer) in near(650, up_to=649)


def second_follow_ups_hit(client, length, replaced, added):
    """Beside Mamba, the first shows that a stop before a prompt's end would pay."""
    for _ in range(2):
        prompt = client.text(length)
        client.send(prompt)
        ending = client.other_than(prompt[-replaced:], added)
        hit = client.hit(prompt[:-replaced] + ending)
    return hit


@pytest.mark.parametrize("changed", [6, 40])
def test_changed_ending(client, promised, changed):
    hit = second_follow_ups_hit(client, 770, changed, changed)
    assert hit in promised("changed ending", 770 - changed)


def test_branch_inside_a_page(client, near, promised):
    prompt = client.text(900)
    client.send(prompt)
    if PIN != "0.28.0":  # Sparse retention keeps a window there once one has branched.
        client.send(prompt[:420] + client.other_than(prompt[420:], 100))
    for _ in range(3):
        branch = prompt[:420] + client.other_than(prompt[420:], 100)
        assert client.hit(branch) in promised("branch", 420)
    assert client.hit(prompt) in near(900, up_to=899)


@pytest.mark.patch("learn-branch-point")
@pytest.mark.parametrize("length", [100, 420])
def test_shared_prefix_from_the_third_request(setup, client, near, length):
    """Full attention finds the branch. Without it, only the output is promised."""
    system = client.text(length)
    hits = [client.hit(system + [3 + i] + client.text(300)) for i in range(4)]
    least = 1 if setup.model == "nemotronh_swa" else length
    assert hits[3] in near(least, up_to=length)
    # Mamba stops inside a page for a branch only once one has been seen to recur.
    third = least - least % max(setup.pages) + 1 if setup.has_mamba else least
    assert hits[2] in near(third, up_to=length)


@pytest.mark.patch("resume-points")
@pytest.mark.parametrize("length", [700, 770])
def test_replaced_ending_hits_near_the_branch(client, near, length):
    hit = second_follow_ups_hit(client, length, 20, 60)
    assert hit in near(length - 64, up_to=length - 20)


@pytest.mark.patch("reuse-reply")
def test_aborted_prefill(engine, client):
    prompt = client.text(1500)
    engine.abort_after(prompt, num_steps=1)
    assert client.hit(prompt) >= 384
