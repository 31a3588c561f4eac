# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Each rule of the adaptive resume policy by itself, with no scheduler."""

import hashlib

import pytest

from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.retention import conversations, measuring, planning
from vllm.v1.core.retention.geometry import Geometry
from vllm.v1.core.retention.history import History, Record, Turn
from vllm.v1.core.retention.keeping import Keeper
from vllm.v1.core.retention.measuring import Chance, Depths, Ledger, Limits
from vllm.v1.core.retention.planning import Habits, Prompt
from vllm.v1.core.retention.points import Kind, Point, Rank
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)

pytestmark = pytest.mark.cpu_test

FULL = FullAttentionManager.config()


def geometry(config, block_size, **settings):
    """Full attention and two more groups, with pages of 256 and a unit of 16."""
    groups = (0, FULL, 256), (1, config, block_size), (2, config, block_size)
    return Geometry(groups, unit=16, page=256, hash_size=16, **settings)


WINDOW = SlidingWindowManager.config(sliding_window=512)
STATE = MambaManager.config(enable_prefix_caching=True)
WINDOWS, STATES = geometry(WINDOW, 256), geometry(STATE, 16)
HASHES = [BlockHash(hashlib.sha256(b"%d" % n).digest()) for n in range(10_000)]


def wanted(rule, prompt, shape, **habits):
    points = rule(prompt, Habits(**habits), shape)
    return [point.position for point in points if point.is_wanted]


@pytest.mark.parametrize(
    "shape, position, num_blocks",
    [
        (WINDOWS, 1024, 4),
        (WINDOWS, 1040, 7),
        (STATES, 1024, 2),
        (STATES, 1040, 3),
        # The interval keeps the whole blocks below 1,024, and dense retention all.
        (geometry(WINDOW, 256, interval=1024), 1280, 2),
        (geometry(WINDOW, 256, interval=None), 1040, 3),
    ],
)
def test_the_blocks_of_a_point(shape, position, num_blocks):
    keys = shape.whole_keys(HASHES, position, 0) + shape.partial_keys(HASHES, position)
    assert shape.count_blocks(keys) == num_blocks
    assert len(set(shape.of_every_group(keys))) == num_blocks


@pytest.mark.parametrize("position, count", [(768, 1), (1040, 0), (1536, 2)])
def test_a_window_beside_another_adds_only_the_blocks_that_differ(position, count):
    assert len(WINDOWS.whole_keys(HASHES, position, 0, beside=1024)) == count


def test_a_prompt_has_points_at_its_end_and_its_last_page():
    assert wanted(planning.end_points, Prompt(1000), STATES) == [992, 768]


def test_beside_exports_the_page_waits_for_a_request_that_needs_it():
    exports = geometry(STATE, 16, exports_states=True)
    assert wanted(planning.end_points, Prompt(1000), exports) == [992]
    assert 768 in wanted(planning.end_points, Prompt(1000), exports, used=[Kind.PAGE])


def test_a_window_has_slack_unless_the_prompt_is_short():
    rule = planning.slack_points
    assert wanted(rule, Prompt(2000), WINDOWS) == [1936]
    assert wanted(rule, Prompt(200), WINDOWS) == []


def test_mamba_has_slack_only_if_the_end_lies_among_replaced_tokens():
    rule, habits = planning.slack_points, {"used": [Kind.SLACK], "replaced_tokens": 4}
    assert wanted(rule, Prompt(2003), STATES) == []
    assert wanted(rule, Prompt(2003), STATES, **habits) == [1936]
    assert wanted(rule, Prompt(2010), STATES, **habits) == []


def test_mamba_stops_at_a_branch_once_one_would_have_been_used():
    rule, prompt = planning.shared_points, Prompt(2000, shared=592)
    assert wanted(rule, prompt, WINDOWS) == [512, 592]
    assert wanted(rule, prompt, STATES) == [512]
    assert wanted(rule, prompt, STATES, used=[Kind.BRANCH]) == [512, 592]


@pytest.mark.parametrize("shared, kind", [(1792, Kind.PAGE), (512, Kind.JUNCTION)])
def test_a_next_turns_own_prefix_is_no_junction(shared, kind):
    prompt = Prompt(3000, shared=shared, last_length=1900)
    assert next(planning.shared_points(prompt, Habits(), WINDOWS)).kind is kind


@pytest.mark.parametrize(
    "tokens, end",
    [
        ([1] * 40 + [8] + [1] * 40 + [9, 1], 41),
        ([1] * 40 + [9] + [1] * 40 + [8, 1], 41),
        ([9] + [1] * 40 + [9, 1], 42),
        ([1] * 40, 0),
    ],
)
def test_the_first_message_ends_on_the_first_end_token(tokens, end):
    assert planning.first_message_end(tokens, [8, 9], start=16) == end


@pytest.mark.parametrize(
    "prompt, positions",
    [
        (Prompt(2000, first_message_end=1000), [992]),
        (Prompt(2000, hit=992, first_message_end=1000), []),
        (Prompt(2000, first_message_end=1995), []),
    ],
)
def test_only_a_new_first_message_with_more_after_it_gets_a_point(prompt, positions):
    assert wanted(planning.first_message_points, prompt, STATES) == positions


@pytest.mark.parametrize(
    "shape, end, positions",
    [
        (WINDOWS, 1005, []),
        (WINDOWS, 1100, [1088]),
        (STATES, 1100, [1088, 1024]),
        (WINDOWS, 520, [512]),
    ],
)
def test_a_request_has_a_point_where_it_ended(shape, end, positions):
    points = planning.plan_reply(Prompt(1000), end, shape)
    assert [point.position for point in points] == positions


@pytest.mark.parametrize("cached, page", [({768, 992}, 768), ({800, 992}, 800)])
def test_the_lowest_point_in_a_page_stands_in_for_its_start(cached, page):
    points = Point(992, Kind.PROMPT_END), Point(768, Kind.PAGE, is_wanted=False)
    settled = [p for p in planning.settle(points, cached, STATES) if p.is_wanted]
    assert settled == [Point(page, Kind.PAGE), Point(992, Kind.PROMPT_END)]


@pytest.mark.parametrize(
    "shape, settings, ranks",
    [
        (STATES, {}, "KEPT UNLIKELY LATEST"),
        (STATES, {"replies_return": False}, "KEPT LATEST UNLIKELY"),
        (STATES, {"last_length": 500}, "FALLBACK UNLIKELY LATEST"),
        (WINDOWS, {"last_length": 500}, "KEPT UNLIKELY LATEST"),
    ],
)
def test_the_ranks_of_a_turn(shape, settings, ranks):
    prompt = Prompt(900, **settings)
    kinds = Kind.PAGE, Kind.PROMPT_END, Kind.REPLY_END
    points = list(map(Point, (768, 896, 960), kinds))
    expected = planning.expected_hit(prompt, points)
    found = [planning.rank_point(point, prompt, expected, shape) for point in points]
    assert " ".join(rank.name for rank in found) == ranks


def test_a_next_turn_lowers_every_rank():
    ranks = Rank.KEPT, Rank.FALLBACK, Rank.LATEST
    lowered = [planning.rank_left_behind(rank) for rank in ranks]
    assert lowered == [Rank.EARLIER, Rank.EARLIER, Rank.UNLIKELY]


def record(time, rank, *keys):
    return Record(HASHES[time], 16, Kind.PAGE, rank, None, keys, size=10, time=time)


def test_history_finds_the_last_points_first_and_forgets_the_oldest():
    history, records = History(3), [record(time, Rank.KEPT) for time in range(5)]
    for each in records:
        history.put(each)
    assert list(history.forget(before=1)) == records[:2]
    assert history.find(HASHES[:4]) == [records[3], records[2]]
    assert list(history.forget(before=4)) == records[2:4]


TOKENS = list(range(3000))


def turn_with(*positions, length=1000, rank=Rank.LATEST, kind=Kind.PAGE):
    """A history of one turn, the turn, and its points last first."""
    history = History(100)
    turn = Turn(length, conversations.checksum(TOKENS, length), replies_return=True)
    turn.hashes = [HASHES[position] for position in positions]
    for position in positions:
        history.put(
            Record(HASHES[position], position, kind, rank, turn, [b"a"], size=2)
        )
    return history, turn, history.owned_by(turn)[::-1]


@pytest.mark.parametrize(
    "shared, position, is_next",
    [(940, 928, True), (930, 928, False), (940, 768, False)],
)
def test_a_next_turn_has_all_of_a_prompt_but_its_slack(shared, position, is_next):
    _, turn, passed = turn_with(position)
    tokens = TOKENS[:shared] + [0] * 200
    assert (conversations.continued_turn(tokens, passed, STATES) is turn) == is_next


def test_a_second_next_turn_is_a_fork():
    _, turn, passed = turn_with(992)
    turn.is_continued = True
    assert conversations.continued_turn(TOKENS, passed, STATES) is None


def test_only_a_reply_that_left_a_point_shows_whether_replies_return():
    history, turn, (reply, end) = turn_with(992, 1104)
    assert conversations.sends_replies_back(turn, reply, history)
    assert not conversations.sends_replies_back(turn, end, history)
    history, turn, (end,) = turn_with(992)
    assert conversations.sends_replies_back(turn, end, history)


def test_an_added_point_never_replaces_another_turns_point_on_a_page():
    (page,), (added,) = (turn_with(768, rank=r)[2] for r in (Rank.EARLIER, Rank.LATEST))
    assert conversations.may_replace(page, added)
    assert not conversations.may_replace(added, page)


def test_a_next_turn_leaves_behind_what_it_has_not_taken_over():
    history, last_turn, _ = turn_with(768, 992)
    _, turn, _ = turn_with(768, 1008)
    history.owned_by(last_turn)[1].borrowed = [b"b"]
    (record,) = conversations.left_behind(last_turn, turn, history)
    assert (record.position, record.rank) == (992, Rank.UNLIKELY)
    assert record.keys == (b"a", b"b")


def test_every_earlier_state_but_the_opening_is_superseded():
    history, turn, _ = turn_with(512, 768, rank=Rank.EARLIER)
    turn.left_behind, turn.opening = turn.hashes, HASHES[512]
    (record,) = conversations.superseded_states(turn, history)
    assert (record.position, record.rank) == (768, Rank.UNLIKELY)


@pytest.mark.parametrize(
    "shape, position, opens",
    [(STATES, 768, True), (STATES, 512, False), (WINDOWS, 2048, False)],
)
def test_only_a_long_first_prompt_beside_mamba_is_an_opening(shape, position, opens):
    (record,) = turn_with(position)[2]
    record.keys = shape.whole_keys(HASHES, position, 0)
    assert (conversations.opening([record], shape) is not None) == opens


def test_a_habit_lasts_as_long_as_the_history():
    log = conversations.HabitLog(STATES)
    _, _, (slack,) = turn_with(928, length=995, kind=Kind.SLACK)
    log.note(slack, time=5)
    assert log.habits([], since=5) == Habits({Kind.SLACK}, replaced_tokens=7)
    assert not log.habits([], since=6).used


@pytest.mark.parametrize("position, used", [(768, {Kind.PAGE}), (992, set())])
def test_a_hit_at_a_prompts_end_shows_no_need_for_pages(position, used):
    passed = turn_with(position)[2]
    assert conversations.HabitLog(STATES).habits(passed, since=0).used == used


def test_a_request_has_one_chance_for_each_rank_beyond_its_hit_elsewhere():
    passed = [*turn_with(928, 992)[2], *turn_with(512, 768, rank=Rank.KEPT)[2]]
    for elsewhere, savings in {0: [992, 768], 800: [192]}.items():
        found = measuring.chances(passed, Depths(1000, 1), elsewhere)
        assert [chance.saving for chance in found] == savings


def test_a_prompts_point_must_outlast_its_own_reply():
    _, turn, (reply, end) = turn_with(992, 1104)
    turn.run_depths = 500, 0, 0, 0, 70, 0
    assert measuring.deepest(end, Depths(1000, 1)) == [500, 0, 0, 0, 70, 0]
    assert measuring.deepest(reply, Depths(1000, 1)) == [0, 0, 0, 0, 70, 0]


def limits(share=0, **by_rank):
    return Limits([by_rank.get(rank.name, 0) for rank in Rank], share)


def trimmed(records, limits):
    keeper = Keeper()
    for each in records:
        keeper.add(each)
    return b"".join(keeper.trim(limits))


def test_a_rank_over_its_limit_loses_its_oldest_points():
    records = [record(t, Rank.EARLIER, key) for t, key in enumerate((b"a", b"b", b"c"))]
    assert trimmed(records, limits(EARLIER=15)) == b"ab"


def test_added_points_over_their_limits_take_turns_in_the_share():
    ranks = Rank.LATEST, Rank.UNLIKELY, Rank.SHARED
    records = list(map(record, range(3), ranks, (b"a", b"b", b"c")))
    assert trimmed(records, limits(share=20)) == b"a"
    assert trimmed(records, limits(share=10, LATEST=10)) == b"b"


def test_a_block_stays_while_another_point_needs_it():
    records = record(0, Rank.EARLIER, b"a", b"b"), record(1, Rank.KEPT, b"b", b"c")
    assert trimmed(records, limits()) == b"a"


def test_a_depth_counts_what_was_used_since_and_each_page_once():
    depths = Depths(1000, page_blocks=2)
    first = depths.tick()
    depths.use_pages(HASHES[:10])
    second = depths.tick()
    depths.use_pages(HASHES[:4])
    depths.add(second, Rank.LATEST, 5)
    assert depths.since(first) == [20, 0, 0, 0, 5, 0]
    assert depths.since(second) == [8, 0, 0, 0, 5, 0]


def test_depths_stay_few_and_close_however_long_the_server_runs():
    depths = Depths(100_000, page_blocks=25)
    for page in HASHES:
        depths.tick()
        depths.use_pages([page])
    assert depths.since(depths.now - 2000)[Rank.KEPT] == pytest.approx(50_000, rel=0.1)
    assert depths.oldest > 1000
    assert len(depths._starts) < 500


def chance(saving, rank, **depths):
    return Chance(saving, rank, [depths.get(each.name, 0) for each in Rank])


def learned(*requests):
    ledger = Ledger(1000, share=0.05)
    for chances in requests:
        ledger.book(chances, prefill=500)
    return ledger.limits


def next_turn(kept, latest):
    """An added point saves 400 tokens more than the point on its page."""
    depths = {"KEPT": kept, "LATEST": latest}
    return chance(5400, Rank.LATEST, **depths), chance(5000, Rank.KEPT, **depths)


def test_with_no_hit_added_points_have_only_their_share():
    found = learned()
    assert (found.share, sum(found.by_rank[Rank.SHARED :])) == (50, 0)
    assert min(found.by_rank[: Rank.SHARED]) >= 1000


def test_added_points_get_the_room_that_hits_leave_unused():
    assert 150 <= learned(next_turn(kept=300, latest=200)).by_rank[Rank.LATEST] <= 500


def test_added_points_get_no_room_that_a_deep_hit_needs():
    deep = [chance(5000, Rank.KEPT, KEPT=880, LATEST=600)]
    found = learned(next_turn(kept=300, latest=200), deep)
    assert found.by_rank[Rank.LATEST] + found.share <= 50


def test_a_miss_that_no_room_would_save_counts_against_nothing():
    hopeless = [chance(50_000, Rank.KEPT, KEPT=1500, EARLIER=500, LATEST=500)]
    turn = next_turn(kept=300, latest=200)
    assert learned(turn, hopeless) == learned(turn)


def test_earlier_turns_give_way_only_if_that_saves_more_than_returns_to_them():
    crowded = [chance(5000, Rank.KEPT, KEPT=800, EARLIER=600)]
    returns = [chance(9000, Rank.EARLIER, KEPT=300, EARLIER=400)]
    assert learned(*[crowded] * 3).by_rank[Rank.EARLIER] < 200
    assert learned(*[crowded, returns] * 3).by_rank[Rank.EARLIER] >= 400


def test_old_requests_count_for_less():
    ledger = Ledger(1000, share=0.05)
    ledger.book([chance(50_000, Rank.KEPT, KEPT=880, LATEST=600)], prefill=500)
    ledger.age(100_000)
    ledger.book(next_turn(kept=300, latest=200), prefill=500)
    assert ledger.limits.by_rank[Rank.LATEST] >= 150
