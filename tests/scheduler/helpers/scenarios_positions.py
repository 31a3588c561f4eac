"""A connector that stores prompts by position in the block table, as LMCache does.

LMCache's own connector needs its server, and its last release does not import on
the main pin. This one takes the same blocks at the same time.
"""

from dataclasses import replace

from families import Family
from scenarios import SHAPES, Scenario, random_layout, random_script, startable
from shadow_connector import OffloadConnector, StoreTransfers
from shadow_engine import ShadowEngine
from shadow_worker import NULL, WrongKV, admitted

from kvpatch.sim import Simulator, as_built, min_blocks


class PositionConnector(OffloadConnector):
    stores_by_position = True

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if offer := self.offers.get(request.request_id):  # It has whole chunks only.
            end = offer.end - offer.end % self.layout.scheduler_block
            self.offers[request.request_id] = replace(offer, end=end)
        return super().get_num_new_matched_tokens(request, num_computed_tokens)


class PositionTransfers(StoreTransfers):
    """Checks each Mamba state that would be stored, after the step that ends its
    chunk. LMCache's chunks are whole blocks of every group, and it skips null ones."""

    def __init__(self, worker):
        super().__init__(worker)
        self.num_stored = {}  # Request -> tokens.

    def report(self, output):
        chunk = self.worker.layout.scheduler_block
        for name, _, hit, _ in admitted(output):
            self.num_stored[name] = hit // chunk * chunk
        for name in output.num_scheduled_tokens:
            seq = self.worker.seqs[name]
            end = min(seq.computed, len(self.worker.requests[name].prompt_token_ids))
            while self.num_stored[name] + chunk <= end:
                self.num_stored[name] += chunk
                self.store(seq, self.num_stored[name])
        return super().report(output)

    def store(self, seq, end):
        for index, group in enumerate(self.worker.layout.groups):
            if group.kind != "mamba":
                continue
            table, column = seq.tables[index], end // group.page - 1
            # A draft's block that appears again has been moved there.
            if table[column] == NULL or table[column] in table[column + 1 :]:
                continue
            if self.worker.pages.get(table[column]) != (index, [seq.prefixes[end]]):
                raise WrongKV(f"{seq.name} stores a wrong state for {end} tokens")


class PositionEngine(ShadowEngine):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.worker.transfers = PositionTransfers(self.worker)


def is_accepted(layout):
    try:
        Simulator(replace(layout, num_blocks=2), connector=PositionConnector)
    except ValueError:
        return False
    return True


def random_position_scenario(rng, seed):
    layout = random_layout(rng, [shape for shape in SHAPES if "mamba" in shape])
    layout = replace(
        layout,
        unit=rng.choice([None, layout.unit, layout.unit]),
        mamba_checkpoints=rng.choice([False, True, True]),
        eagle_drop=True,  # Beside a connector, a release that has it uses it.
        priority=not rng.randint(0, 5),
    )
    if not rng.randint(0, 3):
        layout = replace(layout, encoder_budget=150)
        if rng.randint(0, 1):
            layout = replace(layout, chunked_prefill=False, max_batched_tokens=512)
    layout = startable(as_built(layout))
    if not is_accepted(layout):  # What its refusal would have an operator change.
        layout = replace(layout, chunked_prefill=True)
        layout = replace(layout, lookahead=min(layout.lookahead, 1))
    script = random_script(rng, layout, PositionConnector)
    if layout.priority or rng.randint(0, 1):
        spare = rng.choice([0, 2, 10, 40])
        layout = replace(layout, num_blocks=min_blocks(layout) + spare)
    return Scenario(
        layout, PositionConnector, seed=seed, script=script, engine=PositionEngine
    )


FAMILIES = (Family("positions", 12_000_000, random_position_scenario, 40),)
