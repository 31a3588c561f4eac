"""vLLM's CPU worker, set up for the GPU's runner, with a tap on the drafter."""

import dataclasses
from collections import defaultdict
from contextlib import ExitStack
from typing import Any
from unittest import mock

from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from rig.engine import Drafts
from rig.stack import dma, interpreter
from rig.stack.engine import Fault

_EXPORT = (
    "vllm.model_executor.layers.mamba.checkpoint.MambaPrefillCheckpointExporter.export"
)

interpreter.install()
dma.install()


class Worker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fault: Fault | None = None
        self._undo_fault = ExitStack()
        self._drafts: dict[str, Drafts] = defaultdict(dict)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        assert isinstance(self.model_runner, GPUModelRunner), type(self.model_runner)
        if speculator := self.model_runner.speculator:
            sample_draft = speculator.sample_draft

            def tapped(*args: Any, **kwargs: Any) -> Any:
                self._record(*args[:3])
                return sample_draft(*args, **kwargs)

            speculator.sample_draft = tapped

    def execute_model(self, scheduler_output: Any) -> Any:
        copies = scheduler_output.kv_cache_block_copies or []
        if self._fault is Fault.LOST_COPIES and self._is_last_rank():
            copies = []
        elif self._fault is Fault.LOST_DRAFTER_COPIES:
            drafters = {
                block
                for request in scheduler_output.scheduled_new_reqs
                for group in self.model_runner.speculator.draft_kv_cache_group_ids
                for block in request.block_ids[group]
            }
            copies = [copy for copy in copies if copy.dst_block_id not in drafters]
        else:
            return super().execute_model(scheduler_output)
        return super().execute_model(
            dataclasses.replace(scheduler_output, kv_cache_block_copies=copies)
        )

    def set_fault(self, name: str | None) -> None:
        self._fault = Fault[name] if name else None
        self._undo_fault.close()
        if self._fault is Fault.LOST_LOADS:
            self._undo_fault.enter_context(mock.patch.object(dma, "lose_loads", True))
        elif self._fault is Fault.LOST_EXPORTS:
            self._undo_fault.enter_context(mock.patch(_EXPORT))

    def count_loads(self) -> int:
        return dma.num_loads

    def take_drafts(self) -> dict[str, Drafts]:
        """Return what the drafter has computed since the last call, by request."""
        drafts, self._drafts = dict(self._drafts), defaultdict(dict)
        return drafts

    def _is_last_rank(self) -> bool:
        return self.rank == self.parallel_config.world_size - 1

    def _record(self, hidden_states: Any, positions: Any, slots: Any) -> None:
        requests = self.model_runner.req_states
        rows = zip(hidden_states, positions.tolist(), slots.tolist(), strict=True)
        for state, position, slot in rows:
            known = int(requests.num_computed_tokens.gpu[slot])
            name = requests.index_to_req_id.get(slot)  # Padding has none.
            # What it drafts in mid-prefill is thrown away.
            if name and known >= requests.prompt_len.np[slot]:
                self._drafts[name][known, position] = state.tolist()
