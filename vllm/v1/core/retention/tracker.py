# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Takes each request through planning, measuring and keeping, for one store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vllm.utils.gc_utils import gc_untrack
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.retention import planning
from vllm.v1.core.retention.geometry import Key
from vllm.v1.core.retention.history import History, Record, Turn
from vllm.v1.core.retention.keeping import Keeper
from vllm.v1.core.retention.measuring import Chance, Depths, Ledger
from vllm.v1.core.retention.planning import Habits, Prompt
from vllm.v1.core.retention.points import ADDED_RANKS, SHARED_KINDS, Kind, Point, Rank
from vllm.v1.core.retention.store import Store
from vllm.v1.request import Request

CHAIN = True
NORENEW = 1
OPENING = True


@dataclass(slots=True)
class Plan:
    """A request, as one store sees it."""

    prompt: Prompt
    points: list[Point]
    known: list[Record]
    """The last points of earlier requests that it passes, last first."""
    turn: Turn
    last_turn: Turn | None
    left_behind: Sequence[Key] | None = None
    """The blocks of the earlier turns' points, once it has points of its own."""
    prompt_time: int = 0
    """When its prompt's points were kept."""
    reply: Record | None = None
    """Holds a place for the reply's latest Mamba state, while the request runs."""

    def wanted(self) -> list[Point]:
        """The points that it should cache on its way."""
        hit = self.prompt.hit
        return [p for p in self.points if p.is_wanted and p.position > hit]


def _checksum(request: Request, length: int) -> int:
    end = max(length - planning.PROMPT_SLACK, 0)
    return hash(tuple(request.all_token_ids[max(end - 32, 0) : end]))


class Tracker:
    """Call `plan`, then `admit`, `keep_prompt` and `end`, in that order.

    Args:
        store: The cache whose points it orders.
        share: The part of the store that added points may always hold.

    """

    def __init__(self, store: Store, share: float) -> None:
        self.store = store
        self.geometry = store.geometry
        self.history = History(most_records=max(2 * store.num_blocks, 64))
        self.depths = Depths(store.num_blocks, self.geometry.page_blocks)
        # A denser interval keeps blocks that are no point's, so depths would mislead.
        self.ledger = Ledger(store.num_blocks, share, self.geometry.interval == 0)
        self.keeper = Keeper()
        self._last_used: dict[Kind, int] = {}
        self._replaced_tokens = 0
        self._replies_return = True

    def plan(self, request: Request, hit: int) -> Plan:
        """Changes nothing, so it suits a request that may yet have to wait."""
        geometry, length = self.geometry, request.num_prompt_tokens
        end = min(request.get_max_cache_hit_length(), length) // geometry.hash_size
        known = self.history.find(request.block_hashes[:end])
        last_turn = self._turn_continued_at(request, known[0]) if known else None
        prompt = Prompt(
            length,
            hit,
            shared=request.shared_prefix_boundary,
            first_message_end=0 if last_turn else self._first_message_end(request),
            last_length=last_turn.length if last_turn else 0,
            replies_return=self._do_replies_return(last_turn, known),
        )
        oldest = self.depths.oldest
        used = [kind for kind, time in self._last_used.items() if time >= oldest]
        used += self._kinds_used(known)
        habits = Habits(used, self._replaced_tokens)
        points = planning.plan_prompt(prompt, habits, geometry)
        turn = Turn(length, _checksum(request, length), prompt.replies_return)
        return Plan(prompt, points, known, gc_untrack(turn), last_turn)

    def _turn_continued_at(self, request: Request, record: Record) -> Turn | None:
        """A next turn has all of a prompt but its slack. A second one is a fork."""
        turn = record.turn
        if turn is None or turn.is_continued:
            return None
        if record.position < planning.slack(turn.length, self.geometry):
            return None
        return turn if _checksum(request, turn.length) == turn.checksum else None

    def _do_replies_return(self, turn: Turn | None, known: Sequence[Record]) -> bool:
        """A conversation does as it did last, and a new one as the latest did."""
        if turn is None:
            return self._replies_return
        if any(r.position > turn.length for r in self.history.owned_by(turn)):
            return known[0].position > turn.length
        return turn.replies_return

    def _first_message_end(self, request: Request) -> int:
        tokens, params = request.prompt_token_ids, request.sampling_params
        if tokens is None or params is None:
            return 0
        end_tokens = params.all_stop_token_ids
        return planning.first_message_end(tokens, end_tokens, self.geometry.unit)

    def admit(
        self, request: Request, plan: Plan, room: int, elsewhere: int = 0
    ) -> None:
        """Learn from the request's hit.

        Args:
            request: The request.
            plan: What `plan` returned for it.
            room: The blocks that running requests leave to the LRU.
            elsewhere: The tokens that it would have hit without this store.

        """
        pages = self.geometry.page_hashes(request.block_hashes, plan.prompt.length)
        self.ledger.note_room(room)
        if plan.known and not request.num_preemptions:
            self._learn_habits(plan)
            chances = self._chances(plan.known, elsewhere)
            self.ledger.book(chances, plan.prompt.length - plan.prompt.hit)
        if plan.last_turn:
            plan.last_turn.is_continued = True
        self.depths.remove_pages(pages)

    def _kinds_used(self, known: Sequence[Record]) -> list[Kind]:
        """The kind of the last point that a request passes, unless that point is
        also a prompt's end."""
        if not known:
            return []
        last = known[0]
        if last.kind is Kind.PAGE and last.turn:
            end = planning.prompt_end(last.turn.length, self.geometry)
            if last.position >= end:
                return []
        return [last.kind]

    def _learn_habits(self, plan: Plan) -> None:
        last = plan.known[0]
        self._last_used.update(
            dict.fromkeys(self._kinds_used(plan.known), self.depths.now)
        )
        if plan.last_turn:
            self._replies_return = plan.prompt.replies_return
        if last.kind is Kind.SLACK and last.turn:
            # That prompt's end lay among the tokens that this one replaces.
            length = last.turn.length
            past_end = length - planning.prompt_end(length, self.geometry)
            self._replaced_tokens = max(self._replaced_tokens // 2, 2 * past_end + 1)

    def _chances(self, known: Sequence[Record], elsewhere: int) -> Iterator[Chance]:
        """The last point of each rank, down to one that no limit releases."""
        ranks = set()
        for record in known:
            if Rank.KEPT in ranks or record.position <= elsewhere:
                return
            if record.keys and record.rank not in ranks:
                ranks.add(record.rank)
                yield Chance(
                    record.position - elsewhere, record.rank, self._depths(record)
                )

    def _depths(self, record: Record) -> Sequence[float]:
        """The deepest that a point has lain: while its request ran, or since."""
        since = self.depths.since(record.time)
        if record.turn is None or not record.turn.run_depths:
            return since
        in_run = record.turn.run_depths
        if record.position > record.turn.length:
            # A reply's points are young in the LRU, but it held a place for them.
            in_run = [in_run[rank] * (rank in ADDED_RANKS) for rank in Rank]
        return list(map(max, since, in_run))

    def keep_prompt(self, request: Request, plan: Plan) -> None:
        """The store has cached the prompt, so keep its points."""
        records = self._points_of_turn(request, plan, plan.prompt.length)
        if self.geometry.rolls_states and request.max_tokens > self.geometry.unit // 2:
            plan.reply = self._place_for_reply(request, plan)
            records.append(plan.reply)
        self._put(records)
        plan.prompt_time = self.depths.now

    def _place_for_reply(self, request: Request, plan: Plan) -> Record:
        name = BlockHash(request.request_id.encode())
        rank = Rank.LATEST if plan.prompt.replies_return else Rank.UNLIKELY
        keys = self.geometry.state_keys(name)
        return Record(name, 0, Kind.REPLY_END, rank, None, keys)

    def end(self, request: Request, plan: Plan, num_tokens: int) -> None:
        """The request has ended or been preempted, with `num_tokens` computed."""
        geometry = self.geometry
        if plan.prompt_time:
            plan.turn.run_depths = tuple(self.depths.since(plan.prompt_time))
        if plan.reply and self.history.get(plan.reply.block_hash):
            self.history.remove(plan.reply)
            self._drop(plan.reply)
        if request.is_finished():
            plan.points += planning.plan_reply(plan.prompt, num_tokens, geometry)
        records = self._points_of_turn(request, plan, num_tokens)
        aged = []
        if plan.prompt_time and (NORENEW == 2 or NORENEW and not plan.last_turn):
            aged = [
                r
                for r in records
                if (r.turn or NORENEW == 2) and r.position <= plan.prompt.length
            ]
        self._put(records, aged)
        self.depths.use_pages(geometry.page_hashes(request.block_hashes, num_tokens))
        num_pages = max(num_tokens - plan.prompt.hit, 0) / geometry.page
        self.ledger.age(num_pages * geometry.page_blocks + 1)

    def _points_of_turn(self, request: Request, plan: Plan, end: int) -> list[Record]:
        """Its own points up to `end`. With the last of its prompt's, it leaves the
        last turn's behind."""
        records = self._own_records(request, plan, end)
        plan.turn.hashes = [record.block_hash for record in records]
        has_prompt = end >= planning.prompt_end(plan.prompt.length, self.geometry)
        if has_prompt and plan.left_behind is None:
            earlier = self._leave_behind(plan)
            plan.left_behind = [key for record in earlier for key in record.keys]
            records += earlier
        return records

    def _own_records(self, request: Request, plan: Plan, end: int) -> list[Record]:
        geometry, prompt = self.geometry, plan.prompt
        end = min(end, len(request.block_hashes) * geometry.hash_size)
        points = [point for point in plan.points if point.position <= end]
        positions = {point.position for point in points}
        positions.update(r.position for r in plan.known if r.position <= prompt.hit)
        lowest = min((point.position for point in points), default=0)
        cached = {
            position
            for position in positions
            if lowest <= position <= end and self.is_cached(request, position)
        }
        points = planning.settle(points, cached, geometry)
        expected = planning.expected_hit(prompt, points)
        return [self._record(request, plan, point, expected) for point in points]

    def is_cached(self, request: Request, position: int) -> bool:
        hashes, length = request.block_hashes, request.num_prompt_tokens
        keys = self.geometry.edge_keys(hashes, position, length)
        return all(map(self.store.find, keys))

    def _record(
        self, request: Request, plan: Plan, point: Point, expected: int
    ) -> Record:
        geometry, position = self.geometry, point.position
        block_hash = geometry.hash_at(request.block_hashes, position)
        kind, is_opening = point.kind, plan.last_turn is None
        rank = planning.rank_point(point, plan.prompt, expected, geometry)
        if old := self.history.get(block_hash):
            is_opening |= old.is_opening
            if old.turn is None and old.keys:  # Once shared, always shared.
                kind = kind if kind in SHARED_KINDS else old.kind
                rank = min(old.rank, Rank.KEPT if rank <= Rank.EARLIER else rank)
        turn = None if kind in SHARED_KINDS else plan.turn
        length = plan.prompt.length if turn else position
        keys = (
            self._keys(request.block_hashes, position, length)
            if point.is_wanted
            else ()
        )
        return Record(block_hash, position, kind, rank, turn, keys, is_opening)

    def _keys(
        self, hashes: Sequence[BlockHash], position: int, length: int
    ) -> list[Key]:
        partial = self.geometry.partial_keys(hashes, position)
        keys = [self.store.find(key) or key for key in partial]
        return gc_untrack(keys + self.geometry.whole_keys(hashes, position, length))

    def _leave_behind(self, plan: Plan) -> list[Record]:
        last_turn = plan.last_turn
        if last_turn is None:
            return []
        records = [
            replace(record, rank=planning.rank_left_behind(record.rank))
            for record in self.history.owned_by(last_turn)
            if record.keys and record.block_hash not in plan.turn.hashes
        ]
        on_pages = [r.block_hash for r in records if r.rank is Rank.EARLIER]
        plan.turn.left_behind = on_pages or last_turn.left_behind
        if on_pages and self.geometry.has_states and CHAIN:
            # Sparse retention keeps one earlier Mamba state of a conversation.
            records += [
                replace(record, rank=Rank.UNLIKELY)
                for record in map(self.history.get, last_turn.left_behind)
                if record
                and record.rank is Rank.EARLIER
                and not self._is_document(record)
            ]
        return records

    def _is_document(self, record: Record) -> bool:
        geometry = self.geometry
        attention_blocks = record.position / geometry.page * geometry.page_blocks
        return OPENING and record.is_opening and attention_blocks > record.size

    def _put(self, records: list[Record], aged=()) -> None:
        """Make these the most recently used points, and release what is then over."""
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
        released = list(self.keeper.trim(self.ledger.limits))
        for old in self.history.forget(before=self.depths.oldest):
            unused = self._drop(old)
            if old.rank > Rank.EARLIER:
                released += unused
        renewed = {k: 0 for r in records if r not in aged for k in r.keys}
        gone = set(released)
        self.store.renew([k for k in renewed if k not in gone])
        self.store.release(released)

    def _drop(self, record: Record) -> list[Key]:
        """Stop counting a point, and return the keys that no other needs."""
        self.depths.add(record.time, record.rank, -record.size)
        return self.keeper.remove(record)
