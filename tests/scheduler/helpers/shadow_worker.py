"""A model runner without a model, which checks every KV read.

It sees only `SchedulerOutput`. Where a real worker stores KV, it stores a
fingerprint of the group and of the token prefix that produced that KV, so a slot
holds the right value only if the real one would.
"""

from dataclasses import dataclass, field

from kvpatch.sim import step_result
from kvpatch.sim.capabilities import parameters, vllm

NULL = 0
GARBAGE = "garbage"
VOCAB = 1000


class WrongKV(AssertionError):
    pass


def admitted(output):
    """(id, tokens, computed tokens, block tables) of new and resumed requests."""
    for new in output.scheduled_new_reqs:
        tokens = new.prefill_token_ids or new.prompt_token_ids
        yield new.req_id, tokens, new.num_computed_tokens, new.block_ids
    old = output.scheduled_cached_reqs
    for row, name in enumerate(old.req_ids):
        if name in getattr(old, "resumed_req_ids", ()):  # The V1 runner's way.
            computed, tables = old.num_computed_tokens[row], old.new_block_ids[row]
            yield name, old.all_token_ids[name], computed, tables


@dataclass
class Sequence:
    """The worker's own record of a request."""

    name: str
    tables: list
    computed: int
    tokens: list = field(default_factory=list)
    prefixes: list = field(default_factory=lambda: [0])
    state_columns: dict = field(default_factory=dict)
    """Mamba group -> (the column that its last step ran in, that of its state)."""
    seed: int = 0
    text: int = 0
    """The fingerprint of the tokens alone, from which the next is sampled."""
    context: dict = field(default_factory=dict)
    """Position -> what its KV has seen besides the tokens up to it."""
    spans: list = field(default_factory=list)
    """[start, end) whose tokens attend to each other."""
    prefill_length: int = 0
    handed_over_at: int = 0
    """Where it starts in a pair of engines, which send only that token's window."""
    read_only: bool = False
    num_denoised: int = 0

    def extend(self, tokens):
        for token in tokens:
            context = self.context.get(len(self.tokens), 0)
            self.tokens.append(token)
            self.text = hash((self.text, token))
            self.prefixes.append(hash((self.prefixes[-1], token, context)))

    def sample(self):
        self.extend([hash((self.text, self.seed)) % VOCAB])

    def describe(self, request, layout):
        """Notes what a request's inputs mean for its KV, before any is written."""
        prompt, params = list(request.prompt_token_ids), request.sampling_params
        extra = params.extra_args or {}
        self.seed = params.seed or 0
        if extra.get("kv_transfer_params"):
            self.handed_over_at = self.computed
        self.read_only = bool(extra.get("diffusion_read_only"))
        for feature in request.mm_features or ():
            start = feature.mm_position.offset
            end = start + feature.mm_position.length
            self.context[start] = hash(feature.identifier)
            self.spans += [(start, end)] * layout.bidirectional_images
        if length := extra.get("prefix_lm_len"):
            self.spans += [(0, length), (length, len(prompt))]
            self.context[0] = hash(tuple(prompt[:length]))
            if length < len(prompt):
                self.context[length] = hash(tuple(prompt))
        if self.read_only:  # No pass over the emitted canvas follows.
            self.context[len(prompt)] = hash(("noise", self.name))


@dataclass
class Row:
    """One request's part of a step. Positions [valid, end) hold rejected drafts."""

    seq: Sequence
    start: int
    valid: int
    end: int
    drafts: int
    sampled: list


class NoTransfers:
    """A connector's worker side, in the order in which a step calls it."""

    def flush(self, output):
        """Ends the stores of blocks that this step may overwrite."""

    def start(self, output):
        """Starts the step's loads, and ends the synchronous ones."""

    def report(self, output):
        """Returns the step's KVConnectorOutput, if it has one."""


class ShadowWorker:
    """`checks_lookahead` holds a drafter's KV to the later tokens that it has seen.
    Stock keeps that KV when a streaming update or a decoder replaces those tokens,
    as it costs accepted drafts and never changes the output."""

    def __init__(self, simulator, seed=0, checks_lookahead=True):
        self.checks_lookahead = checks_lookahead
        self.layout = layout = simulator.layout
        self.cache = simulator.cache
        self.unit = simulator.scheduler.hash_block_size
        self.seed = seed
        self.pages = {}  # block id -> (group index, slots), or Mamba's state
        self.seqs = {}
        self.requests = {}
        self.transfers = NoTransfers()
        self.num_copies = 0
        # Per group: each draft fingerprint so far -> that of its own position.
        self.drafted = [{} for _ in layout.groups]

    def execute(self, output):
        """One step, in the order of vLLM's model runners."""
        self.update_sequences(output)
        self.transfers.flush(output)
        for block in output.new_block_ids_to_zero or ():
            self.pages.pop(block, None)
        self.copy(output.kv_cache_block_copies or ())
        rows = [
            self.plan(name, count, output.scheduled_spec_decode_tokens.get(name, ()))
            for name, count in output.num_scheduled_tokens.items()
        ]
        for index, group in enumerate(self.layout.groups):
            if group.kind == "mamba":
                self.move_states(index, rows)
        loads_first = getattr(output, "has_sync_kv_loads", True)
        if loads_first:
            self.transfers.start(output)
        for index, group in enumerate(self.layout.groups):
            if group.kind == "mamba":
                self.scan(index, rows, output)
            else:
                self.attend(index, rows)
        for row in rows:
            row.seq.computed = row.valid
        if not loads_first:
            self.transfers.start(output)
        sampled = {row.seq.name: row.sampled for row in rows}
        return step_result(sampled, self.transfers.report(output))

    def update_sequences(self, output):
        for name in output.finished_req_ids:
            self.seqs.pop(name, None)
        cached = output.scheduled_cached_reqs
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, new in zip(self.seqs[name].tables, blocks or (), strict=False):
                table.extend(new)
        self.requests |= {new.req_id: new for new in output.scheduled_new_reqs}
        for name, tokens, computed, tables in admitted(output):
            seq = self.seqs[name] = Sequence(name, [list(t) for t in tables], computed)
            seq.describe(self.requests[name], self.layout)
            seq.extend(tokens)
            seq.prefill_length = len(tokens)

    def copy(self, copies):
        self.copy_pages(copies)
        self.num_copies += len(copies)

    def copy_pages(self, copies):
        sources = {source for source, _ in copies}
        targets = [target for _, target in copies]
        if sources & set(targets) or len(set(targets)) < len(targets):
            raise WrongKV(f"chained block copies: {copies}")
        for source, target in copies:
            group, content = self.pages.get(source, (None, []))
            self.pages[target] = group, list(content)

    def plan(self, name, count, drafts):
        seq = self.seqs[name]
        start, end = seq.computed, seq.computed + count
        known = len(seq.tokens)
        if any(first < end < last for first, last in seq.spans):
            raise WrongKV(f"{name}'s step ends at {end}, in a bidirectional span")
        is_diffusion = self.layout.scheduler == "diffusion"
        if end - len(drafts) < known or (is_diffusion and not drafts):
            return Row(seq, start, end, end, 0, [])
        assert end - len(drafts) == known, "scheduled tokens that do not exist"
        if is_diffusion:
            return self.denoise(seq, start, end)
        accepted = hash((seq.text, self.seed, 1)) % (len(drafts) + 1)
        if start < seq.prefill_length:  # The drafts only pad the step.
            accepted = 0
        for _ in range(accepted + 1):
            seq.sample()
        return Row(seq, start, known + accepted, end, len(drafts), seq.tokens[known:])

    def denoise(self, seq, start, end):
        """A pass over noise, then one that commits the canvas. A read-only request
        emits it from the first, and its KV stays that of the noise."""
        seq.num_denoised += 1
        if seq.num_denoised % 2 and not seq.read_only:
            return Row(seq, start, start, end, end - start, [])
        for _ in range(start, end):
            seq.sample()
        return Row(seq, start, end, end, end - start, seq.tokens[start:])

    def expected(self, seq, index, start, end):
        """Fingerprints for positions [start, end); a drafter's KV is not final
        until the tokens that it looks ahead to exist."""
        looks_ahead = self.layout.groups[index].draft and self.checks_lookahead
        shift = 1 + self.layout.lookahead * looks_ahead
        known = seq.prefixes[start + shift : end + shift]
        return known + [GARBAGE] * (end - start - len(known))

    def pieces(self, seq, index, start, end):
        """Splits [start, end) into (block, first slot, first position, count)."""
        span = self.layout.span(self.layout.groups[index])
        while start < end:
            count = min(end - start, span - start % span)
            yield seq.tables[index][start // span], start % span, start, count
            start += count

    def write(self, seq, index, start, end, garbage=False):
        group = self.layout.groups[index]
        for block, slot, position, count in self.pieces(seq, index, start, end):
            if block == NULL:
                if group.kind == "dflash":  # Its writer skips unbacked pages.
                    continue
                raise WrongKV(f"{seq.name} writes {position} to {group}'s null page")
            if self.pages.get(block, (None,))[0] != index:
                self.pages[block] = index, [None] * self.layout.span(group)
            self.pages[block][1][slot : slot + count] = (
                [GARBAGE] * count
                if garbage
                else self.expected(seq, index, position, position + count)
            )
        if not garbage:
            self.note_drafts(seq, index, start, end)

    def note_drafts(self, seq, index, start, end):
        if self.layout.groups[index].draft and self.layout.eagle_drop:
            values = self.expected(seq, index, start, end)
            own = seq.prefixes[start + 1 : end + 1]
            self.drafted[index].update(zip(values, own, strict=False))
            self.drafted[index].pop(GARBAGE, None)

    def read(self, seq, index, start, end):
        for block, slot, position, count in self.pieces(seq, index, max(start, 0), end):
            owner, slots = self.pages.get(block, (None, []))
            expected = self.expected(seq, index, position, position + count)
            found = slots[slot : slot + count]
            if found != expected and self.layout.groups[index].draft:
                self.excuse_page_end(seq, index, position, found, expected)
            if owner != index or found != expected:
                raise WrongKV(
                    f"{seq.name} reads wrong KV in [{position}, {position + count}) "
                    f"of {self.layout.groups[index]}, block {block}"
                )

    def excuse_page_end(self, seq, index, start, found, expected):
        """The limit of the EAGLE drop, in stock too: a key in the next page shows
        that some request drafted this continuation, but not that it was the one
        that wrote this page. So a page's last slots may hold another continuation
        of the same prefix, provided that the right one was drafted as well."""
        span = self.layout.span(self.layout.groups[index])
        for i, (value, right) in enumerate(zip(found, expected, strict=False)):
            if (
                self.layout.eagle_drop
                and span - (start + i) % span <= self.layout.lookahead
                and right in self.drafted[index]
                and self.drafted[index].get(value) == seq.prefixes[start + i + 1]
            ):
                found[i] = right

    def attend(self, index, rows):
        """One attention layer: every row writes, then every row reads."""
        group = self.layout.groups[index]
        redone = max(self.layout.lookahead - 1, 0)
        rewrites_from = {}
        drafter = group.draft or group.kind == "dflash"
        for row in rows:
            seq = row.seq
            # Multi-module MTP rewrites the positions that lacked their lookahead.
            known = len(seq.tokens) - len(row.sampled)
            first = max(known - self.layout.lookahead, 0) if group.draft else row.start
            rewrites_from[seq.name] = min(first, row.start)
            self.write(seq, index, rewrites_from[seq.name], row.valid)
            end = row.end + self.layout.spec_tokens * (drafter and bool(row.sampled))
            end = min(end, self.layout.max_model_len)
            self.write(seq, index, row.valid, end, garbage=True)
        for row in rows:
            if group.kind == "dflash":
                if row.sampled:
                    self.read(row.seq, index, row.valid - group.window + 1, row.valid)
            else:
                # All the retained tokens count as read, which is stricter than the
                # in-tree speculator. The drop keeps rewrites above a hit.
                if self.layout.eagle_drop:
                    redone = row.start - rewrites_from[row.seq.name]
                below = min(redone, row.start - row.seq.handed_over_at)
                reach = group.window - 1 + below if group.window else row.start
                if group.kind == "chunked":
                    reach = row.start % group.window
                self.read(row.seq, index, row.start - reach, row.valid)

    def set_state(self, seq, index, column, position):
        block = seq.tables[index][column]
        if block == NULL:
            raise WrongKV(f"{seq.name} writes its state at {position} to the null page")
        state = GARBAGE if position is None else seq.prefixes[position]
        self.pages[block] = index, [state]

    def export(self, index, row, output):
        """(position, block) of the state that the backend saves inside a chunk."""
        if not hasattr(output, "mamba_prefill_checkpoints"):
            return self.export_to_the_table(index, row)
        exports = (output.mamba_prefill_checkpoints or {}).get(index, {})
        if row.seq.name not in exports:
            return None
        offset, block = exports[row.seq.name]
        if not 0 < offset < row.end - row.drafts - row.start:
            raise WrongKV(f"{row.seq.name} exports a state outside its chunk")
        return row.start + offset, block

    def export_to_the_table(self, index, row):
        """Before 0.36.0, the backend works out a position and a column by itself."""
        layout = self.layout
        if not layout.mamba_checkpoints or row.end - row.drafts - row.start <= 1:
            return None
        module = vllm("model_executor.layers.mamba.checkpoint")
        compute = module.compute_mamba_prefill_checkpoints
        known = {
            "seq_lens": [row.end],
            "query_lens": [row.end - row.start],
            "hash_block_size": self.unit,
            "mamba_block_size": layout.groups[index].page,
            "checkpoint_alignment": layout.checkpoint_alignment,
            "drop_eagle_block": layout.eagle_drop,
            "num_hash_lookahead_tokens": 0 if layout.eagle_drop else layout.lookahead,
        } | vars(self.cache)
        arguments = {name: known[name] for name in parameters(compute) if name in known}
        (offset,), (column,) = compute(**arguments)
        block = row.seq.tables[index][column] if offset else NULL
        return None if block == NULL else (row.start + offset, block)

    def move_states(self, index, rows):
        """Copies each state into the column of the step's last token, if that is
        another than the last step's. The forward pass reads it there."""
        page, copies = self.layout.groups[index].page, []
        for row in rows:
            table, columns = row.seq.tables[index], row.seq.state_columns
            last, column = columns.get(index, ((row.start - 1) // page,) * 2)
            running = (row.end - 1) // page
            if row.start and running != last:
                copies += [(table[column], table[running])] * (
                    table[column] != table[running]
                )
                column = running
            columns[index] = running, column
        self.copy_pages(copies)

    def scan(self, index, rows, output):
        """One Mamba layer: every row reads its last state, then writes new ones."""
        page = self.layout.groups[index].page
        for row in rows:
            _, column = row.seq.state_columns[index]
            state = row.start and self.pages.get(row.seq.tables[index][column])
            if row.start and state != (index, [row.seq.prefixes[row.start]]):
                raise WrongKV(f"{row.seq.name} resumes a wrong state at {row.start}")
        for row in rows:
            seq, first = row.seq, row.end - row.drafts
            running = (row.end - 1) // page
            if export := self.export(index, row, output):
                position, block = export
                self.pages[block] = index, [seq.prefixes[position]]
            # Each draft's state has a column of its own until acceptance is known.
            for position in range(first, row.end + 1):
                accepted = position if position <= row.valid else None
                self.set_state(seq, index, running + position - first, accepted)
            seq.state_columns[index] = running, running + row.valid - first
            boundary = row.valid // page * page
            if row.drafts and boundary >= first:
                self.set_state(seq, index, boundary // page - 1, boundary)
