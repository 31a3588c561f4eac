"""Counts the prompt tokens that the script sends: beforehand, and as its progress."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace

from kvpatch.errors import note
from kvpatch.verify.judge import REPLAYS
from kvpatch.verify.plan import Plan, Scene
from kvpatch.verify.script import Reply, Script, Server, Tokens

PROGRESS_SECONDS = 5.0


class Meter:
    """Stands before a server. With none, it makes up the replies."""

    def __init__(self, server: Server | None = None, usual: int = 0) -> None:
        self.sent = 0
        self._server = server
        self._usual = usual
        self._noted = time.monotonic()

    def complete(
        self, prompts: Sequence[Tokens], count: int, salt: str, engine: int = 0
    ) -> list[Reply]:
        self._count(prompts)
        if self._server:
            return self._server.complete(prompts, count, salt, engine)
        return [Reply([0] * count, [{"": 0.0}] * count) for _ in prompts]

    def cold(
        self, prompts: Sequence[Tokens], count: int, engine: int = 0
    ) -> list[Reply]:
        if not self._server:
            return self.complete(prompts, count, "")
        self._count(prompts)
        return self._server.cold(prompts, count, engine)

    def _count(self, prompts: Sequence[Tokens]) -> None:
        if self._server and time.monotonic() - self._noted >= PROGRESS_SECONDS:
            note(f"sent {self.sent:,}; a run with no replay sends {self._usual:,}")
            self._noted = time.monotonic()
        self.sent += sum(map(len, prompts))


def cost_of(plan: Plan) -> tuple[int, int]:
    """Return the prompt tokens of a run with no suspect, and the most of any."""
    meter = Meter()
    script = Script(meter, plan, words=[0], seed=0)
    script.calibrate()
    calibration = meter.sent

    @functools.cache
    def tokens(scene: Scene) -> int:
        before = meter.sent
        list(script.play(scene))
        return meter.sent - before

    scenes = sum(tokens(replace(scene, engine=0)) for scene in plan.scenes)
    return calibration + scenes, calibration + (1 + REPLAYS) * scenes
