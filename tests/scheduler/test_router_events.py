"""The device's KV events, as read by a router that chains blocks by their parent."""

import pytest

from kvpatch.sim import Group, Layout, Simulator, hybrid

LAYOUTS = {
    "gemma": (Group("full", 32), *[Group("swa", 16, 40)] * 2),
    "mamba+swa": hybrid(32, "swa", 40),
}
UNIT = 4


def announced(layout):
    """Return the BlockStored events of a few chats."""
    simulator, events = Simulator(layout), []
    simulator.scheduler.kv_event_publisher.publish = lambda b: events.extend(b.events)
    for chat in range(4):
        for length in (3, 70 + chat, 150, 163 + 7 * chat, 300):
            simulator.serve(range(1000 * chat, 1000 * chat + length))
    return [event for event in events if hasattr(event, "token_ids")]


@pytest.mark.patch("sparse-block-events")
@pytest.mark.parametrize("unit", [None, UNIT])
@pytest.mark.parametrize("name", LAYOUTS)
def test_an_event_is_a_whole_block_to_place_or_a_smaller_one_to_skip(name, unit):
    groups = LAYOUTS[name]
    events = announced(Layout(groups, unit, kv_events=True, max_batched_tokens=64))
    # A prefix has one hash in every group. Here, a token says where it stands.
    ends = {None: 0}
    sizes = set()
    for event in events:
        size, tokens = event.block_size, list(event.token_ids)
        assert event.block_hashes and len(tokens) == size * len(event.block_hashes)
        sizes.add(size)
        start = tokens[0] % 1000
        for count, block_hash in enumerate(event.block_hashes, 1):
            end = start + count * size
            assert ends.setdefault(block_hash, end) == end
        if size != groups[event.group_idx].page:
            assert size == unit
        elif event.group_idx == 0:
            assert ends[event.parent_block_hash] == start
        else:
            assert ends.get(event.parent_block_hash, start) == start
    assert sizes == {group.page for group in groups} | ({unit} - {None})
