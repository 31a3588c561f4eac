"""Reads recorded traffic, in any of the formats, into a workload."""

from dataclasses import dataclass, field
from pathlib import Path

from kvpatch.traffic import conversations, formats, rendering
from kvpatch.traffic.calls import Workload
from kvpatch.traffic.files import BadInput, Ledger
from kvpatch.traffic.options import Options
from kvpatch.traffic.records import Blocks
from kvpatch.traffic.sample import Sample
from kvpatch.traffic.tokenizing import Source
from kvpatch.traffic.writer import Writer, usual_end


@dataclass(frozen=True)
class Trace:
    workload: Workload
    conversations: int
    """Of the requests that were kept."""
    notes: list[str]
    """What was assumed, sampled or left out, a sentence each."""
    format: str = formats.TEXT
    share: float = 1
    """Of the requests that the sample holds."""
    sessions: int = 0
    """The file's records that were kept."""
    tail: int = 0
    """Tokens at a prompt's end that its follow-up is taken to replace."""
    cached: dict[int, float] = field(default_factory=dict)
    """By a call's index, the tokens that the log says were cached."""


def load(path: Path, options: Options, source: Source | None = None) -> Trace:
    """Only a trace that holds text needs the `source` of a tokenizer, and vLLM."""
    ledger = Ledger(path)
    with ledger.blaming():
        sample = Sample(ledger, options, source)
        conversations.recover_replies(sample.records, ledger)
        records, end_tokens = rendering.render(sample.records, source, ledger)
        writer = Writer(options, sample.tail, end_tokens or usual_end(records), ledger)
        for record in records:
            ledger.line = record.line
            if isinstance(record.prompt, Blocks):
                writer.add_blocks(record, sample.follows_an_opening(record))
            else:
                writer.add_ids(record)
    if not writer.calls:
        problem = f"every prompt is longer than the model's {options.max_model_len:,}"
        raise BadInput(path, f"{problem} tokens: raise --max-model-len after --")
    workload = Workload("trace", tuple(writer.calls))
    count = len({call.session for call in workload.calls})
    if sample.format == formats.TEXT and not sample.names_conversations:
        count = conversations.count(workload, writer.endings)
    return Trace(
        workload,
        count,
        [*sample.notes(), *ledger.notes()],
        sample.format,
        len(sample.records) / sample.requests,
        sample.entries,
        sample.tail,
        writer.cached,
    )
