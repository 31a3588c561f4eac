"""An engine that has the GPU's model runner, interpreted by Triton on a CPU."""

import enum
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from rig import overlay
from rig.engine import Drafts, Engine, EngineError, Host, Reply, Tokens

_OPTIONS: dict[str, Any] = {
    "worker_cls": "rig.stack.worker.Worker",
    "disable_log_stats": False,
    # The interpreter's time grows with these, and compiles nothing to warm up.
    "max_num_seqs": 4,
    "max_model_len": 1024,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 32 << 20,
    "kernel_config": {"enable_jit_warmup": False},
}
_VARIABLES = {
    "TRITON_INTERPRET": "1",
    # With no visible device, vLLM accepts a Triton that has no driver.
    "CUDA_VISIBLE_DEVICES": "",
    # Autotuning needs a device.
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
    # 0.28.0 has two GPU runners. This is the one that later releases keep.
    "VLLM_USE_V2_MODEL_RUNNER": "1",
}


class Fault(enum.Enum):
    """What a control breaks in the worker."""

    LOST_COPIES = "the last rank makes no page copy"
    LOST_DRAFTER_COPIES = "a new request gets no copy of a DFlash page"
    LOST_EXPORTS = "Mamba exports no checkpoint"
    LOST_LOADS = "loads from the CPU tier move nothing"


def offloading(
    connector: str = "OffloadingConnector", **settings: Any
) -> dict[str, Any]:
    """Return a Stack's options for a CPU tier. `settings` are the connector's."""
    config = {
        "kv_connector": connector,
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 64 << 20, **settings},
    }
    return {"kv_transfer_config": config}


class StackHost(Host):
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        super().__init__(model, options)
        self.counts = Counter[str]()
        self.schedule = self.scheduler.schedule
        self.scheduler.schedule = self.schedule_and_count
        publisher = self.scheduler.kv_event_publisher
        self.publish, publisher.publish = publisher.publish, self.publish_and_count

    def publish_and_count(self, batch: Any) -> None:
        self.counts["event_batches"] += 1
        self.publish(batch)

    def schedule_and_count(self, *args: Any, **kwargs: Any) -> Any:
        # A request is still in flight if the last step's output has not come back.
        requests = self.scheduler.requests.values()
        in_flight = any(request.num_output_placeholders for request in requests)
        output = self.schedule(*args, **kwargs)
        self.counts["async_steps"] += in_flight
        self.counts["sync_loads"] += getattr(output, "has_sync_kv_loads", False)
        return output

    def take_drafts(self) -> dict[str, Drafts]:
        # vLLM adds a suffix to each id. Of the ranks, the last has a drafter.
        taken = self.engine.collective_rpc("take_drafts")[-1]
        return {name.partition("-")[0]: its for name, its in taken.items()}

    def transfer(self, prompt: Tokens, count: int, params: dict[str, Any]) -> Reply:
        """Decode one request that has these `kv_transfer_params`."""
        return self.generate([prompt], count, None, {"kv_transfer_params": params})[0]

    def forget(self) -> None:
        """Empty the device's prefix cache, and leave a connector's."""
        for _ in range(10):
            # As a server's loop would, go on until the connector has made its stores.
            while self.scheduler.has_requests():
                self.engine.step()
            if self.engine.reset_prefix_cache():
                return
            # Simple offload hears of a store's end only while some request runs.
            self.generate([[0]])
        raise EngineError("blocks are still held with no request running")

    def set_fault(self, fault: Fault | None) -> None:
        self.engine.collective_rpc("set_fault", args=(fault and fault.name,))

    def counters(self) -> Counter[str]:
        """Return vLLM's Prometheus counters, without `vllm:`, and the host's own."""
        from vllm.v1.metrics import reader

        totals = self.counts.copy()
        totals["copies_from_cpu"] = sum(self.engine.collective_rpc("count_loads"))
        for metric in self.engine.get_metrics():
            if isinstance(metric, reader.Counter):
                totals[metric.name.removeprefix("vllm:")] += metric.value
        return totals

    def addresses(self) -> set[str]:
        """Return the address at each end of every socket that the engine has open."""
        import psutil

        engine = psutil.Process()
        return {
            end.ip
            for process in (engine, *engine.children(recursive=True))
            for connection in process.net_connections("inet")
            for end in (connection.laddr, connection.raddr)
            if end
        }

    def shut_down(self) -> None:
        """Stop the ranks, which would leave shared memory behind if killed."""
        self.engine.engine_core.shutdown()


class Stack(Engine):
    """`environment.preload()` must come first.

    With `exports`, Mamba exports checkpoints from inside a forward pass, as on a GPU.
    """

    host = StackHost

    def __init__(self, *paths: Any, exports: bool = False, **options: Any) -> None:
        edits = {overlay.STACK_VARIABLE: "runner exports" if exports else "runner"}
        options["variables"] = _VARIABLES | edits | options.get("variables", {})
        super().__init__(*paths, **_OPTIONS | options)

    def close(self) -> None:
        import psutil

        with suppress(EngineError):
            self.shut_down()
        # The ranks of an engine that failed would outlive it.
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._side.pid).children(recursive=True):
                child.kill()
        super().close()
