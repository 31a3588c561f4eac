# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Takes each request through planning, measuring and keeping, for one store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from vllm.utils.gc_utils import gc_untrack
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.retention import conversations, measuring, planning
from vllm.v1.core.retention.geometry import Key
from vllm.v1.core.retention.history import History, Record, Turn
from vllm.v1.core.retention.keeping import Keeper
from vllm.v1.core.retention.planning import Prompt
from vllm.v1.core.retention.points import ADDED_RANKS, SHARED_KINDS, Kind, Point, Rank
from vllm.v1.core.retention.store import Store
from vllm.v1.request import Request


@dataclass(slots=True)
class Plan:
    """A request, as one store sees it."""

    prompt: Prompt
    points: list[Point]
    passed: list[Record]
    """The last points of earlier requests that it passes, last first."""
    turn: Turn
    last_turn: Turn | None
    left_behind: Sequence[Record] | None = None
    """The earlier turns' points, once it has points of its own."""
    prompt_time: int = 0
    """When its prompt's points were kept."""
    reply: Record | None = None
    """Holds a place for the reply's latest Mamba state, while the request runs."""

    def wanted(self) -> list[Point]:
        """The points that it should cache on its way."""
        hit = self.prompt.hit
        return [p for p in self.points if p.is_wanted and p.position > hit]


class Tracker:
    """Call `plan`, `admit`, `keep_prompt` and `end`, in that order.

    A store that hears of a request only at its end does without `keep_prompt`.

    Args:
        store: The cache whose points it orders.
        share: The part of the store that added points may always hold.

    """

    def __init__(self, store: Store, share: float) -> None:
        self.store = store
        self.geometry = geometry = store.geometry
        self.history = History(most_records=max(2 * store.num_blocks, 64))
        self.habit_log = conversations.HabitLog(geometry)
        self.depths = measuring.Depths(store.num_blocks, geometry.page_blocks)
        # A denser interval keeps blocks that are no point's, so depths would mislead.
        self.ledger = measuring.Ledger(store.num_blocks, share, geometry.interval == 0)
        self.keeper = Keeper()

    def plan(self, request: Request, hit: int) -> Plan:
        """Changes nothing, so it suits a request that may yet have to wait."""
        geometry, length = self.geometry, request.num_prompt_tokens
        tokens = request.all_token_ids
        end = min(request.get_max_cache_hit_length(), length) // geometry.hash_size
        passed = self.history.find(request.block_hashes[:end])
        shared = request.shared_prefix_boundary
        if last_turn := conversations.continued_turn(tokens, passed, geometry):
            returns = conversations.sends_replies_back(
                last_turn, passed[0], self.history
            )
            prompt = Prompt(length, hit, shared, returns, last_length=last_turn.length)
        else:
            returns, end = self.habit_log.replies_return, self._first_message(request)
            prompt = Prompt(length, hit, shared, returns, first_message_end=end)
        habits = self.habit_log.habits(passed, since=self.depths.oldest)
        points = planning.plan_prompt(prompt, habits, geometry)
        turn = Turn(length, conversations.checksum(tokens, length), returns)
        return Plan(prompt, points, passed, gc_untrack(turn), last_turn)

    def _first_message(self, request: Request) -> int:
        tokens, params = request.prompt_token_ids, request.sampling_params
        if tokens is None or params is None:
            return 0
        end_tokens = params.all_stop_token_ids
        return planning.first_message_end(tokens, end_tokens, self.geometry.unit)

    def admit(
        self, request: Request, plan: Plan, room: float, elsewhere: int = 0
    ) -> None:
        """Learn from the request's hit.

        Args:
            request: The request.
            plan: What `plan` returned for it.
            room: The blocks that running requests leave to the LRU.
            elsewhere: The tokens that it would have hit without this store.

        """
        prompt = plan.prompt
        self.ledger.note_room(room)
        if plan.passed and not request.num_preemptions:
            self.habit_log.note(plan.passed[0], self.depths.now)
            chances = list(measuring.chances(plan.passed, self.depths, elsewhere))
            self.ledger.book(chances, prefill=prompt.length - prompt.hit)
        if plan.last_turn:
            plan.last_turn.is_continued = True
            self.habit_log.replies_return = prompt.replies_return
        pages = self.geometry.page_hashes(request.block_hashes, prompt.length)
        self.depths.remove_pages(pages)

    def keep_prompt(self, request: Request, plan: Plan) -> None:
        """The store has cached the prompt, so keep its points."""
        records = self._records(request, plan, plan.prompt.length)
        to_next_unit = -plan.prompt.length % self.geometry.unit
        if self.geometry.rolls_states and request.max_tokens > to_next_unit + 1:
            name = BlockHash(request.request_id.encode())  # No cache has its keys.
            rank = Rank.LATEST if plan.prompt.replies_return else Rank.UNLIKELY
            keys = self.geometry.state_keys(name)
            plan.reply = Record(name, 0, Kind.REPLY_END, rank, None, keys)
            records.append(plan.reply)
        self._keep(records, renewed=records)
        plan.prompt_time = self.depths.now

    def end(self, request: Request, plan: Plan, num_tokens: int) -> None:
        """The request has ended or been preempted, with `num_tokens` computed."""
        geometry, prompt = self.geometry, plan.prompt
        if plan.reply and self.history.pop(plan.reply.block_hash):
            self._drop(plan.reply)
        reply = planning.plan_reply(prompt, num_tokens, geometry)
        reply = reply if request.is_finished() else []
        if plan.prompt_time:
            plan.turn.run_depths = tuple(self.depths.since(plan.prompt_time))
        if reply or plan.last_turn or not plan.prompt_time:
            plan.points += reply
            self._keep_turn(request, plan, num_tokens)
        else:
            self.depths.tick()
        self.depths.use_pages(geometry.page_hashes(request.block_hashes, num_tokens))
        new_blocks = geometry.count_page_blocks(max(num_tokens - prompt.hit, 0))
        self.ledger.age(new_blocks + 1)

    def _keep_turn(self, request: Request, plan: Plan, num_tokens: int) -> None:
        records = self._records(request, plan, num_tokens)
        records += self._opening(plan, records)
        renewed = records
        if not plan.last_turn:
            # Many first turns have no second, so their prompts' points keep their age.
            length = plan.prompt.length
            renewed = [r for r in records if r.turn is None or r.position > length]
        self._keep(records, renewed)

    def _opening(self, plan: Plan, records: Sequence[Record]) -> list[Record]:
        """The point that each turn of a conversation renews, once it is left behind."""
        block_hash = plan.last_turn and plan.last_turn.opening
        record = self.history.get(block_hash) if block_hash else None
        if record is None or record.rank is not Rank.EARLIER:
            return []
        is_listed = any(each.block_hash == block_hash for each in records)
        return [] if is_listed else [replace(record)]

    def _records(self, request: Request, plan: Plan, end: int) -> list[Record]:
        """The request's points up to `end`. With the last of its prompt's, it leaves
        the last turn's behind."""
        geometry, hashes = self.geometry, request.block_hashes
        points = self._settle(hashes, plan, min(end, len(hashes) * geometry.hash_size))
        expected = planning.expected_hit(plan.prompt, points)
        records: list[Record] = []
        for point in sorted(points, key=lambda point: point.kind.value):
            record = self._record(hashes, plan, point, expected)
            if not conversations.may_replace(
                record, self.history.get(record.block_hash)
            ):
                continue
            if point.is_wanted:
                self._set_keys(hashes, record, records)
            records.append(record)
        plan.turn.hashes = tuple(record.block_hash for record in records)
        if plan.last_turn:
            plan.turn.opening = plan.last_turn.opening
        else:
            plan.turn.opening = conversations.opening(records, geometry)
        has_prompt = end >= planning.prompt_end(plan.prompt.length, geometry)
        if plan.last_turn and has_prompt and plan.left_behind is None:
            plan.left_behind = self._leave_behind(plan.last_turn, plan.turn)
            records += plan.left_behind
        return records

    def _settle(self, hashes: Sequence[BlockHash], plan: Plan, end: int) -> list[Point]:
        """The planned points up to `end`, in the light of what is really cached."""
        points = [point for point in plan.points if point.position <= end]
        positions = {point.position for point in points}
        lowest, highest = min(positions, default=end), min(plan.prompt.hit, end)
        positions.update(
            r.position for r in plan.passed if lowest < r.position <= highest
        )
        length, edge_keys = plan.prompt.length, self.geometry.edge_keys
        cached = [
            position
            for position in positions
            if all(map(self.store.find, edge_keys(hashes, position, length)))
        ]
        return planning.settle(points, cached, self.geometry)

    def _record(
        self, hashes: Sequence[BlockHash], plan: Plan, point: Point, expected: int
    ) -> Record:
        geometry, position, kind = self.geometry, point.position, point.kind
        block_hash = geometry.hash_at(hashes, position)
        rank = planning.rank_point(point, plan.prompt, expected, geometry)
        old = self.history.get(block_hash)
        if old and old.keys and old.turn is None:  # Once shared, always shared.
            kind = kind if kind in SHARED_KINDS else old.kind
            rank = min(old.rank, Rank.KEPT if rank <= Rank.EARLIER else rank)
        turn = None if kind in SHARED_KINDS else plan.turn
        return Record(block_hash, position, kind, rank, turn)

    def _set_keys(
        self, hashes: Sequence[BlockHash], record: Record, firmer: Iterable[Record]
    ) -> None:
        """An added point's window is mostly that of a point on a page. While that one
        is kept for good, it is enough to follow the rest."""
        geometry, position, turn = self.geometry, record.position, record.turn
        lenders = (
            r for r in firmer if r.rank is Rank.KEPT and r.turn is turn and r.keys
        )
        lender = next(lenders, None)
        beside = 0
        if lender and record.rank in ADDED_RANKS and not geometry.has_states:
            beside, record.borrowed = lender.position, lender.keys
        # A shared point must serve the shortest request, which needs the most.
        length = turn.length if turn else 0
        partial = geometry.partial_keys(hashes, position)
        keys = [self.store.find(key) or key for key in partial]
        record.keys = gc_untrack(
            keys + geometry.whole_keys(hashes, position, length, beside)
        )

    def _leave_behind(self, last_turn: Turn, turn: Turn) -> list[Record]:
        history, geometry = self.history, self.geometry
        records = conversations.left_behind(last_turn, turn, history)
        on_pages = tuple(r.block_hash for r in records if r.rank is Rank.EARLIER)
        turn.left_behind = on_pages or last_turn.left_behind
        if on_pages and geometry.has_states:
            records += conversations.superseded_states(last_turn, history)
        return records

    def _keep(self, records: Sequence[Record], renewed: Iterable[Record]) -> None:
        """Make these the latest points, and release those that are then too many."""
        time = self.depths.tick()
        counted: set[Key] = set()
        for record in sorted(records, key=lambda record: record.rank):
            record.time = time
            record.size = self.geometry.count_blocks(set(record.keys) - counted)
            counted.update(record.keys)
        for record in records:
            if old := self.history.put(record):
                self._drop(old)
            self.depths.add(time, record.rank, record.size)
            self.keeper.add(record)
        released = dict.fromkeys(self.keeper.trim(self.ledger.limits))
        for old in self.history.forget(before=self.depths.oldest):
            unneeded = self._drop(old)
            if old.rank > Rank.EARLIER:  # The others are left to the LRU.
                released.update(dict.fromkeys(unneeded))
        keys = dict.fromkeys(key for record in renewed for key in record.keys)
        self.store.renew([key for key in keys if key not in released])
        self.store.release(list(released))

    def released_keys(self, plan: Plan) -> list[Key]:
        """Those of the request's points, and of its last turn's, that are not kept."""
        records = *map(self.history.get, plan.turn.hashes), *(plan.left_behind or ())
        keys = (key for record in records if record for key in record.keys)
        return [key for key in keys if not self.keeper.needs(key)]

    def _drop(self, record: Record) -> list[Key]:
        """Stop counting a point, and return the keys that no other needs."""
        self.depths.add(record.time, record.rank, -record.size)
        return self.keeper.remove(record)
