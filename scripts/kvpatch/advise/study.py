"""The rounds of replays in one `advise` run. This runs in vLLM's interpreter."""

from collections.abc import Iterator, Sequence
from typing import Any

from kvpatch.advise import choice
from kvpatch.advise.choice import Variant
from kvpatch.advise.findings import Findings
from kvpatch.advise.job import Job
from kvpatch.advise.pool import Pools, Room
from kvpatch.advise.sides import Sides
from kvpatch.advise.trials import Outcome, Trial
from kvpatch.errors import UsageError
from kvpatch.traffic import synthetic
from kvpatch.traffic.trace import Trace


def advise(job: Job) -> Iterator[dict[str, Any]]:
    """Yield the findings whenever they grow."""
    return Study(job, Sides(job)).run()


def _built_in() -> Trace:
    remark = (
        "With no --trace, the traffic is built in: chats of 5,000 to 9,000 tokens, "
        "and questions on shared system prompts. Yours will differ."
    )
    workload = synthetic.mixed()
    return Trace(workload, len({call.session for call in workload.calls}), [remark])


class Study:
    def __init__(self, job: Job, sides: Sides) -> None:
        if not sides.shapes[True].layout.prefix_caching:
            raise UsageError(
                "prefix caching is off for this model and these flags, so nothing can "
                "hit: add --enable-prefix-caching after --"
            )
        self._job, self._sides = job, sides
        self._traffic = sides.read(job.trace) if job.trace else _built_in()
        self._pools = Pools(job, sides.shapes, self._traffic, sides.smallest_pool)
        self._found = Findings(job, self._pools, self._traffic)
        self._known: dict[Trial, Outcome] = {}

    def run(self) -> Iterator[dict[str, Any]]:
        found, shape = self._found, self._pools.shape
        own = [self._pools.users_room]
        if refusal := self._sides.stocks_refusal:
            found.outcomes[own[0], Variant(False)] = Outcome(refusal=refusal)
        yield from self._replay(own, choice.first_round(shape.layout, self._job.units))
        if refusal := found.refusals().get(Variant(True)):
            raise UsageError(f"vLLM can't serve this: {refusal}")
        more = choice.second_round(found.rows(), shape.has_resume_policy)
        yield from self._replay(own, more)
        found.is_decided = True
        yield found.fields()
        best = choice.best_stock(found.rows()), choice.best_patched(found.rows())
        variants = [row.variant for row in best if row]
        yield from self._replay(self._pools.other_rooms(), variants)
        yield found.fields()

    def _replay(
        self, rooms: Sequence[Room], variants: Sequence[Variant]
    ) -> Iterator[dict[str, Any]]:
        """No replay runs twice: a pool that is ample stands for all larger ones."""
        outcomes, wanted = self._found.outcomes, dict[Trial, list[Any]]()
        variants = [v for v in variants if v.patched in self._sides.shapes]
        for key in ((room, variant) for room in rooms for variant in variants):
            trial = self._pools.trial(key[1], key[0])
            if isinstance(trial, str):
                outcomes[key] = Outcome(refusal=trial)
            elif trial in self._known:
                outcomes[key] = self._known[trial]
            else:
                outcomes[key] = None  # It holds the row's place in the table.
                wanted.setdefault(trial, []).append(key)
        if not wanted:
            return
        for trial, outcome in self._sides.replay(self._traffic.workload, wanted):
            self._known[trial] = outcome
            outcomes.update(dict.fromkeys(wanted[trial], outcome))
            if self._found.rows():
                yield self._found.fields()
