"""What Mamba blocks of one unit add."""

from typing import Any

from kvpatch.check.probes.needs import CACHING, MAMBA, OFFLOADING
from kvpatch.check.probes.registry import Kind, Seen, probe, require
from kvpatch.check.probes.subject import OTHER, Subject, full, mamba
from kvpatch.sim.connectors import cpu_offload
from kvpatch.sim.simulator import REPLY_TOKEN


def _next_turn_hits_the_last_unit(connect: dict[str, Any] | None = None) -> Seen:
    engine = Subject(full(832), mamba(832), unit=64, retention=0, connect=connect)
    engine.run(range(1000), 200)
    require(engine.lookup(range(1000)) > 0, "a resent prompt gives no hit")
    hit = engine.lookup([*range(1000), *[REPLY_TOKEN] * 200, OTHER])
    return hit == 1152, f"a prompt of 1000 and its reply of 200 hit {hit}"


@probe(Kind.FEATURE, "mamba-unit-blocks", needs=(CACHING, MAMBA))
def mamba_reply_reused() -> Seen:
    """Beside Mamba, a chat's next turn reuses the reply to its last unit."""
    return _next_turn_hits_the_last_unit()


@probe(Kind.FEATURE, "offload-unit-blocks", needs=(CACHING, MAMBA, OFFLOADING))
def mamba_reply_reused_behind_offload() -> Seen:
    """Beside Mamba and behind CPU offload, a reply is reused to its last unit."""
    return _next_turn_hits_the_last_unit(cpu_offload(100))
