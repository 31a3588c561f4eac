"""The outcomes of the replays, as the fields that `--json` prints."""

from dataclasses import replace
from typing import Any

from kvpatch.advise import choice, description
from kvpatch.advise.choice import Row, Variant
from kvpatch.advise.job import Job
from kvpatch.advise.pool import Pools, Room
from kvpatch.advise.trials import Outcome
from kvpatch.traffic import yardsticks
from kvpatch.traffic.trace import Trace

Fields = dict[str, Any]


class Findings:
    def __init__(self, job: Job, pools: Pools, traffic: Trace) -> None:
        self.outcomes: dict[tuple[Room, Variant], Outcome | None] = {}
        """In the order of the tables, and None until replayed."""
        self.is_decided = False
        """Whether the first table is whole."""
        self._job, self._pools, self._traffic = job, pools, traffic
        self._shape, self._workload = pools.shape, traffic.workload

    def _in_users_room(self) -> dict[Variant, Outcome]:
        return {
            variant: outcome
            for (room, variant), outcome in self.outcomes.items()
            if outcome and room == self._pools.users_room
        }

    def refusals(self) -> dict[Variant, str]:
        return {v: x.refusal for v, x in self._in_users_room().items() if x.refusal}

    def rows(self) -> list[Row]:
        rows = [
            self._row(v, x) for v, x in self._in_users_room().items() if not x.refusal
        ]
        return sorted(rows, key=lambda row: row.variant.patched)

    def _row(self, variant: Variant, outcome: Outcome) -> Row:
        score = yardsticks.score(self._workload, outcome.hits)
        milliseconds = outcome.seconds / len(outcome.hits) * 1e3
        figures = score.prefill_tokens, score.median_excess, milliseconds
        return Row(variant, *figures, score.p95_excess, outcome.hits)

    def fields(self) -> Fields:
        workload, shape, pools = self._workload, self._shape, self._pools
        rows, trace = self.rows(), self._traffic
        return {
            "layout": description.groups_text(shape.layout.groups),
            "max_model_len": shape.layout.max_model_len,
            "pool": {
                "blocks": pools.blocks,
                "block_bytes": shape.block_bytes,
                "tokens": int(pools.blocks * shape.tokens_per_block),
                "starts_full": pools.starts_full,
            },
            "traffic": {
                "requests": len(workload.calls),
                "warm_requests": sum(map(bool, workload.limits)),
                "conversations": self._traffic.conversations,
                "prompt_tokens": workload.prompt_tokens,
                "least_prefill_tokens": workload.least_prefill,
            },
            "results": [
                self._figures(row) | {"cached_tokens": row.hits} for row in rows
            ],
            "refused": [self._named(v, why) for v, why in self.refusals().items()],
            "server": self._server(rows) if self._traffic.cached else None,
            **self._verdicts(rows),
            "room": [
                self._of_room(room, variant, outcome)
                for (room, variant), outcome in self.outcomes.items()
                if outcome and room != pools.users_room
            ],
            "notes": [*self._job.notes, *shape.notes, *pools.notes, *trace.notes],
        }

    def _server(self, rows: list[Row]) -> Fields:
        """The hit rate in the log, and that of each row that may be the server."""
        cached = self._traffic.cached
        tokens = sum(self._workload.calls[index].length for index in cached)
        sides = [True] if self._job.logged_by_patched else [False, True]
        candidates = [Variant(patched, self._shape.layout.unit) for patched in sides]
        return {
            "requests": len(cached),
            "hit_rate": round(sum(cached.values()) / tokens, 4),
            "predicted": {
                row.variant.name: round(sum(row.hits[n] for n in cached) / tokens, 4)
                for row in rows
                if row.variant in candidates
            },
        }

    def _verdicts(self, rows: list[Row]) -> Fields:
        if not self.is_decided:
            return dict.fromkeys(["advice", "stock_is_enough", "best"])
        patched, stock = choice.best_patched(rows), choice.enough(rows)
        best = stock or patched
        reason = choice.reason(rows, self.refusals(), self._shape.layout)
        enough = None
        if stock:
            beside = f"With the series, {choice.compared(patched, stock)}."
            enough = self._named(stock.variant, beside)
        return {
            "advice": self._named(patched.variant, reason),
            "stock_is_enough": enough,
            "best": self._figures(best) | {"trades": choice.trades(best, rows)},
        }

    def _of_room(self, room: Room, variant: Variant, outcome: Outcome) -> Fields:
        size = self._pools.gibibytes(room.tier_blocks)
        fields: Fields = {
            "pool_factor": room.factor,
            "tier_factor": round(room.tier_blocks / self._pools.blocks, 2),
            "kv_offloading_size": float(f"{size:.3g}") or None,
        }
        if outcome.refusal:
            return self._named(variant, outcome.refusal) | fields
        fields = self._figures(self._row(variant, outcome)) | fields
        if room.factor == 1 and (loss := self._tiers_loss(room, variant)):
            fields["tier_loses"] = loss
        return fields

    def _tiers_loss(self, room: Room, variant: Variant) -> str | None:
        """Say why a tier costs prefill. The room with none stands for the user's."""
        room = room if room.tier_blocks else self._pools.users_room
        tiered = self.outcomes.get((room, variant))
        plain = self.outcomes.get((Room(), variant))
        if not (tiered and tiered.hits and plain and plain.hits):
            return None
        losses = [a - b for a, b in zip(plain.hits, tiered.hits, strict=True)]
        if sum(losses) <= choice.EQUAL * self._row(variant, plain).prefill_tokens:
            return None
        cause = "the blocks are the same, but other prefixes or states are kept"
        if limits := tiered.limits - plain.limits:
            cause = f"beside a KV connector, {' and '.join(sorted(limits))}"
        count = sum(loss > 0 for loss in losses)
        return (
            f"With it, {count:,} requests lose {sum(losses):,} tokens in all: {cause}."
        )

    def _figures(self, row: Row) -> Fields:
        return self._named(row.variant) | {
            "prefill_tokens": row.prefill_tokens,
            "median_recomputed_tokens": row.median_excess,
            "p95_recomputed_tokens": row.p95_excess,
            "scheduler_ms": round(row.scheduler_ms, 3),
        }

    def _named(self, variant: Variant, reason: str | None = None) -> Fields:
        by_variable = variant.dense and not self._shape.has_retention_flag
        fields = {
            "name": variant.name,
            "patched": variant.patched,
            "unit": variant.unit,
            "flags": (replace(variant, dense=False) if by_variable else variant).flags,
            "unset": [choice.RETENTION_VARIABLE] if by_variable else [],
        }
        return fields | {"reason": reason} if reason else fields
