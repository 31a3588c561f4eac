"""The whole of one `advise` run. This runs in vLLM's interpreter."""

import concurrent.futures
import importlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvpatch.advise import choice, description, pool, trials
from kvpatch.advise.choice import Row, Variant
from kvpatch.advise.deployment import Shape
from kvpatch.advise.job import Job
from kvpatch.advise.side import Side, import_vllm
from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.sim import Layout
from kvpatch.traffic import replay, synthetic, texts, trace, yardsticks
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.tokenizing import Source

# Most of the cost of importing vLLM, which the sides can then share.
_LIBRARIES = ("torch._dynamo", "torch._inductor.compile_fx", "openai", "fastapi")
_LIBRARIES_OF_MODELS = ("transformers.modeling_utils", "transformers.processing_utils")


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
    workload, share, traffic_notes = _traffic(job, sources[True].result())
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
    study = _Study(job, sides, shapes, workload, share)
    study.notes += traffic_notes
    study.refusals |= refusals
    return study.run()


def _traffic(job: Job, source: Source | None) -> tuple[Workload, float, list[str]]:
    if job.trace is None:
        built_in = (
            "With no --trace, the traffic is built in: chats of 5,000 to 9,000 tokens, "
            "and questions on shared system prompts. Yours will differ."
        )
        return synthetic.mixed(), 1, [built_in]
    found = trace.load(Path(job.trace), job.trace_options, source)
    return found.workload, found.share, found.notes


class _Study:
    def __init__(
        self,
        job: Job,
        sides: dict[bool, Side],
        shapes: dict[bool, Shape],
        workload: Workload,
        share: float,
    ) -> None:
        self.job, self.sides, self.shapes = job, sides, shapes
        self.shape = shapes[True]
        self.notes = list(self.shape.notes)
        self.refusals: dict[Variant, str] = {}
        self.rows: list[Row] = []
        self.hits: dict[Variant, list[int]] = {}
        self.workload = self._servable(workload)
        self.blocks = pool.blocks(job, self.shape)
        if not pool.is_given(job, self.shape):
            self.notes.append(
                "The pool is a guess: give --kv-cache-memory or --kv-cache-tokens."
            )
        self.layouts = self._layouts(share)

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

    def _layouts(self, share: float) -> dict[bool, Layout]:
        """Each side's layout, with the pool that the replay uses."""
        layouts = {}
        for patched, shape in self.shapes.items():
            longest = self.workload.longest + shape.layout.spec_tokens + 2
            layout = replace(shape.layout, unit=None, max_model_len=longest)
            # The sides have the same memory, but may cut it into different blocks.
            scale = (self.shape.block_bytes or 1) / (shape.block_bytes or 1)
            blocks = math.floor(self.blocks * scale * share)
            smallest = self.sides[patched].submit(trials.smallest_pool, layout).result()
            smallest += 2 * len(layout.groups)  # For copies, with a unit.
            if patched and blocks < smallest:
                self.notes.append(
                    f"The pool is raised to {smallest:,} blocks, to fit every prompt."
                )
            elif patched and share < 1:
                self.notes.append(f"The sample runs in {share:.0%} of the pool.")
            # More blocks than this change no hit, and take time to fill.
            ample = 2 * replay.roomy_pool(self.workload, layout, smallest)
            blocks = min(max(blocks, smallest), ample)
            if blocks > description.MAX_BLOCKS:
                message = f"the limit is a pool of {description.MAX_BLOCKS:,} blocks"
                raise KvpatchError(Exit.USAGE, f"{message}: lower --max-requests")
            layouts[patched] = replace(layout, num_blocks=blocks)
        return layouts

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
        self._replay(choice.follow_ups(self.rows, self.shape.has_resume_policy))
        return self._fields()

    def _replay(self, variants: Sequence[Variant]) -> None:
        from tqdm import tqdm

        by_side = {
            patched: chosen
            for patched in self.layouts
            if (chosen := [v for v in variants if v.patched == patched])
        }
        trials.replies.value = 0
        futures = [
            self.sides[patched].submit(
                trials.run,
                self.workload,
                [variant.applied_to(self.layouts[patched]) for variant in chosen],
                not self.job.fresh_pool,
            )
            for patched, chosen in by_side.items()
        ]
        count, size = sum(map(len, by_side.values())), len(self.workload.calls)
        if count:
            note(f"replaying {size:,} requests, {count} time{'s' * (count > 1)}")
        with tqdm(
            total=count * size, unit=" requests", leave=False, disable=None
        ) as bar:
            while concurrent.futures.wait(futures, timeout=0.2).not_done:
                bar.update(trials.replies.value - bar.n)
        for chosen, future in zip(by_side.values(), futures, strict=True):
            for variant, outcome in zip(chosen, future.result(), strict=True):
                self._record(variant, outcome)

    def _record(self, variant: Variant, outcome: trials.Outcome) -> None:
        if outcome.refusal:
            self.refusals[variant] = outcome.refusal
            return
        score = yardsticks.score(self.workload, outcome.hits)
        milliseconds = outcome.seconds / len(outcome.hits) * 1e3
        self.hits[variant] = outcome.hits
        self.rows.append(
            Row(variant, score.prefill_tokens, score.median_excess, milliseconds)
        )

    def _fields(self) -> dict[str, Any]:
        workload, shape = self.workload, self.shape
        chosen = choice.best(self.rows).variant
        rows = sorted(self.rows, key=lambda row: row.variant.patched)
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
                "conversations": len({call.session for call in workload.calls}),
                "prompt_tokens": workload.prompt_tokens,
                "least_prefill_tokens": workload.least_prefill,
            },
            "results": [
                self._named(row.variant)
                | {
                    "prefill_tokens": row.prefill_tokens,
                    "median_recomputed_tokens": row.median_excess,
                    "scheduler_ms": round(row.scheduler_ms, 3),
                    "cached_tokens": self.hits[row.variant],
                }
                for row in rows
            ],
            "refused": [
                self._named(v) | {"reason": why} for v, why in self.refusals.items()
            ],
            "advice": self._named(chosen)
            | {"reason": choice.reason(self.rows, self.refusals, shape.layout)},
            "notes": self.notes,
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
