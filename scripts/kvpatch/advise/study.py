"""The whole of one `advise` run. This runs in vLLM's interpreter."""

import importlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvpatch.advise import choice, description, launch, pool, trials
from kvpatch.advise.choice import Row, Variant
from kvpatch.advise.deployment import Shape
from kvpatch.advise.job import Job
from kvpatch.advise.replays import Replay, Replays
from kvpatch.advise.side import Side, import_vllm
from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.sim import Layout
from kvpatch.traffic import replay, synthetic, texts, yardsticks
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.trace import Trace

# Most of the cost of importing vLLM, which the sides can then share.
_LIBRARIES = ("torch._dynamo", "torch._inductor.compile_fx", "openai", "fastapi")
_LIBRARIES_OF_MODELS = ("transformers.modeling_utils", "transformers.processing_utils")
_POOL_FACTORS = 0.5, 2, 4
_TIER_FACTOR = 4
"""The CPU tier that is tried, in pools. It also holds what the pool does."""
_AMPLE = 20
"""In so many times what the traffic fills, even the policy's small share holds it."""


@dataclass(frozen=True)
class _Room:
    """A pool, as a multiple of the user's, and a CPU tier behind it."""

    factor: float = 1
    tier_blocks: int = 0


def advise(job: Job) -> dict[str, Any]:
    for name in (*_LIBRARIES, *_LIBRARIES_OF_MODELS):
        with suppress(ImportError):  # A miss costs only time.
            importlib.import_module(name)
    # By whether they are patched.
    sides = {False: Side(), True: Side()}
    imports, sources, builds = {}, {}, {}
    for patched, side in sides.items():
        overlay = job.patched if patched else job.stock
        imports[patched] = side.submit(import_vllm, job.root, overlay, job.model.device)
        sources[patched] = side.submit(trials.read_flags, job.model, patched)
        builds[patched] = side.submit(trials.build, job.model)
    imports[True].result()
    source = sources[True].result()
    shapes = {True: builds[True].result()}
    refusals = {}
    try:
        shapes[False] = builds[False].result()
    except KvpatchError as error:  # The series mends some faults at start-up.
        refusals[Variant(False)] = str(error)
    if not shapes[True].layout.prefix_caching:
        raise KvpatchError(
            Exit.USAGE,
            "prefix caching is off for this model and these flags, so nothing can "
            "hit: add --enable-prefix-caching after --",
        )
    if job.trace is None:
        traffic = _built_in()
    else:
        note(f"reading {job.trace}")
        arguments = Path(job.trace), job.trace_options, source
        traffic = sides[True].submit(trials._read_trace, *arguments).result()
    study = _Study(job, sides, shapes, traffic)
    study.refusals |= refusals
    return study.run()


def _built_in() -> Trace:
    remark = (
        "With no --trace, the traffic is built in: chats of 5,000 to 9,000 tokens, "
        "and questions on shared system prompts. Yours will differ."
    )
    workload = synthetic.mixed()
    count = len({call.session for call in workload.calls})
    return Trace(workload, count, 0, workload.name, 1, [remark], count)


class _Study:
    def __init__(
        self,
        job: Job,
        sides: dict[bool, Side],
        shapes: dict[bool, Shape],
        traffic: Trace,
    ) -> None:
        self.job, self.sides, self.shapes, self.traffic = job, sides, shapes, traffic
        self.shape = shapes[True]
        self.notes = list(self.shape.notes)
        self.refusals: dict[Variant, str] = {}
        self.rows: dict[Variant, Row | None] = {}
        """In the order of the table, and None until replayed."""
        self.hits: dict[Variant, list[int]] = {}
        self.rooms: dict[tuple[_Room, Variant], Row | str | None] = {}
        """A string is the reason why there is no row."""
        self.is_decided = False
        self.workload = self._servable(traffic.workload)
        self.replays = Replays(job, sides, self.workload)
        self.blocks = pool.blocks(job, self.shape)
        if not pool.is_given(job, self.shape):
            self.notes.append(
                "The pool is a guess: give --kv-cache-memory or --kv-cache-tokens."
            )
        tier_blocks = (
            self.shape.tier_bytes // self._bytes_of(1) if self.shape.tier_bytes else 0
        )
        self.room = _Room(1, tier_blocks)
        if tier_blocks:
            self.notes.append(
                "Every row has your --kv-offloading-size. Its hits count."
            )
        self.layouts = {patched: self._smallest(patched) for patched in shapes}
        smallest = self.layouts[True].num_blocks
        if math.floor(self.blocks * traffic.share) < smallest:
            self.notes.append(
                f"The pool is raised to {smallest:,} blocks, to fit every prompt."
            )
        elif traffic.share < 1:
            self.notes.append(f"The sample runs in {traffic.share:.0%} of the pool.")
        self.notes += traffic.notes

    def _bytes_of(self, blocks: int) -> int:
        """On all devices together, as --kv-offloading-size counts. 0 if unknown."""
        return blocks * (self.shape.block_bytes or 0) * self.shape.workers

    def _servable(self, workload: Workload) -> Workload:
        """Leave out what the server would reject, and end replies where it would."""
        most = self.shape.layout.max_model_len
        given = self.job.model.description
        if self.job.trace is None or (given and most == Layout(()).max_model_len):
            return workload
        calls = []
        for call in workload.calls:
            if call.length < most:
                room = most - call.length
                *start, end = texts.split(call.reply_runs, room)[0]
                calls.append(replace(call, reply=end, reply_start=tuple(start)))
        if not calls:
            message = f"every prompt is longer than the model's {most:,} tokens"
            raise KvpatchError(Exit.USAGE, f"{message}: raise --max-model-len after --")
        if lost := len(workload.calls) - len(calls):
            self.notes.append(
                f"Prompts of {most:,} tokens or more, left out: {lost:,}."
            )
        return Workload(workload.name, tuple(calls))

    def _smallest(self, patched: bool) -> Layout:
        """A side's layout, with the least pool that fits every request."""
        layout = self.shapes[patched].layout
        longest = self.workload.longest + layout.spec_tokens + 2
        layout = replace(layout, unit=None, max_model_len=longest)
        smallest = self.sides[patched].submit(trials.smallest_pool, layout).result()
        # The rest is for copies, with a unit.
        return replace(layout, num_blocks=smallest + 2 * len(layout.groups))

    def _trial(self, variant: Variant, room: _Room) -> Replay | str:
        """Return what to replay, or why that can't be done."""
        layout, shape = self.layouts[variant.patched], self.shapes[variant.patched]
        # The sides have the same memory, but may cut it into different blocks.
        scale = (self.shape.block_bytes or 1) / (shape.block_bytes or 1)
        scale *= self.traffic.share
        blocks = math.floor(self.blocks * room.factor * scale)
        if room.factor < 1 and self.blocks * room.factor < self.shape.min_blocks - 1:
            return "vLLM would not start with this --max-model-len"
        if room.factor != 1 and blocks < layout.num_blocks:
            return "the sample's share of it is too small: raise --max-requests"
        # More blocks than this change no hit, and take time to fill.
        roomy = replay.roomy_pool(self.workload, layout, layout.num_blocks)
        ample = max(2 * roomy, min(_AMPLE * roomy, description.MAX_BLOCKS))
        blocks = min(max(blocks, layout.num_blocks), ample)
        if blocks > description.MAX_BLOCKS:
            message = f"the limit is a pool of {description.MAX_BLOCKS:,} blocks"
            return f"{message}: lower --max-requests"
        layout = variant.applied_to(replace(layout, num_blocks=blocks))
        tier = min(math.ceil(room.tier_blocks * scale), ample)
        return variant.patched, trials._Trial(layout, tier)

    def run(self) -> dict[str, Any]:
        layout = self.shape.layout
        units = sorted(
            {*(self.job.units or choice.units(layout)), layout.unit or 0} - {0}
        )
        kinds = {group.kind for group in layout.groups}
        variants = [Variant(False)]
        if layout.retention is not None and kinds - {"full", "mla"}:
            variants.append(Variant(False, dense=True))
        self._replay([*variants, Variant(True), *(Variant(True, u) for u in units)])
        if refusal := self.refusals.get(Variant(True)):
            raise KvpatchError(Exit.USAGE, f"vLLM can't serve this: {refusal}")
        self._replay(choice.follow_ups(self._rows(), self.shape.has_resume_policy))
        self.is_decided = True
        self._try_more_room()
        return self._fields()

    def _rows(self) -> list[Row]:
        return [row for row in self.rows.values() if row]

    def _replay(self, variants: Sequence[Variant]) -> None:
        wanted = {}
        for variant in variants:
            if variant.patched in self.layouts and variant not in self.refusals:
                trial = self._trial(variant, self.room)
                if isinstance(trial, str):
                    raise KvpatchError(Exit.USAGE, trial)
                wanted[variant], self.rows[variant] = trial, None
        for variant, outcome in self.replays.run(wanted):
            if outcome.refusal:
                self.refusals[variant] = outcome.refusal
                continue
            self.rows[variant] = self._row(variant, outcome)
            self.hits[variant] = outcome.hits
            launch._save(self.job, self._fields())

    def _try_more_room(self) -> None:
        """Replay each side's best row in other pools, and before a CPU tier."""
        best = choice._best_of_stock(self._rows()), choice.best(self._rows())
        tier_blocks = max(_TIER_FACTOR * self.blocks, 2 * self.room.tier_blocks)
        if block := self._bytes_of(1):
            # A size that one would type.
            size = float(f"{tier_blocks * block / (1 << 30):.2g}")
            tier_blocks = int(size * (1 << 30)) // block
        rooms = [replace(self.room, factor=factor) for factor in _POOL_FACTORS]
        wanted = {}
        for room in (*rooms, _Room(1, tier_blocks)):
            for variant in (row.variant for row in best if row):
                trial = self._trial(variant, room)
                self.rooms[room, variant] = trial if isinstance(trial, str) else None
                if not isinstance(trial, str):
                    wanted[room, variant] = trial
        launch._save(self.job, self._fields())
        for key, outcome in self.replays.run(wanted):
            self.rooms[key] = outcome.refusal or self._row(key[1], outcome)
            launch._save(self.job, self._fields())

    def _row(self, variant: Variant, outcome: trials.Outcome) -> Row:
        score = yardsticks.score(self.workload, outcome.hits)
        milliseconds = outcome.seconds / len(outcome.hits) * 1e3
        return Row(
            variant,
            score.prefill_tokens,
            score.median_excess,
            milliseconds,
            score.p95_excess,
        )

    def _fields(self) -> dict[str, Any]:
        workload, shape = self.workload, self.shape
        rows = sorted(self._rows(), key=lambda row: row.variant.patched)
        return {
            "layout": description.groups_text(shape.layout.groups),
            "max_model_len": shape.layout.max_model_len,
            "pool": {
                "blocks": self.blocks,
                "block_bytes": shape.block_bytes,
                "tokens": int(self.blocks * shape.tokens_per_block),
                "starts_full": not self.job.fresh_pool,
            },
            "traffic": {
                "requests": len(workload.calls),
                "warm_requests": sum(map(bool, workload.limits)),
                "conversations": self.traffic.conversations,
                "prompt_tokens": workload.prompt_tokens,
                "least_prefill_tokens": workload.least_prefill,
            },
            "results": [
                self._figures(row) | {"cached_tokens": self.hits[row.variant]}
                for row in rows
            ],
            "refused": [
                self._named(v) | {"reason": why} for v, why in self.refusals.items()
            ],
            "advice": self._advice() if self.is_decided else None,
            "stock_is_enough": self._enough() if self.is_decided else None,
            "room": [
                self._of_room(room, variant, found)
                for (room, variant), found in self.rooms.items()
                if found
            ],
            "notes": self.notes,
        }

    def _advice(self) -> dict[str, Any]:
        rows = self._rows()
        reason = choice.reason(rows, self.refusals, self.shape.layout)
        return self._named(choice.best(rows).variant) | {"reason": reason}

    def _enough(self) -> dict[str, Any] | None:
        stock, chosen = choice._enough(self._rows()), choice.best(self._rows())
        if stock is None:
            return None
        reason = f"With the series, {choice._compared(chosen, stock)}."
        return self._named(stock.variant) | {"reason": reason}

    def _of_room(
        self, room: _Room, variant: Variant, found: Row | str
    ) -> dict[str, Any]:
        size = self._bytes_of(room.tier_blocks) / (1 << 30)
        fields = self._named(variant) | {
            "pool_factor": room.factor,
            "tier_factor": round(room.tier_blocks / self.blocks, 2),
            "kv_offloading_size": float(f"{size:.3g}") or None,
        }
        if isinstance(found, str):
            return fields | {"reason": found}
        return fields | self._figures(found)

    def _figures(self, row: Row) -> dict[str, Any]:
        return self._named(row.variant) | {
            "prefill_tokens": row.prefill_tokens,
            "median_recomputed_tokens": row.median_excess,
            "p95_recomputed_tokens": row.p95_excess,
            "scheduler_ms": round(row.scheduler_ms, 3),
        }

    def _named(self, variant: Variant) -> dict[str, Any]:
        shape = self.shapes.get(variant.patched, self.shape)
        by_variable = variant.dense and not shape.has_retention_flag
        return {
            "name": variant.name,
            "patched": variant.patched,
            "unit": variant.unit,
            "flags": (replace(variant, dense=False) if by_variable else variant).flags,
            "unset": [choice.RETENTION_VARIABLE] * by_variable,
        }
