"""Play the script, and decide: right, wrong or can't tell.

A warm reply beyond the limit is only a suspect. A fault follows from a request's
lengths, and a rare rounding (as in the choice of an expert) from its tokens. So a
suspect is replayed with other tokens, until Wald's sequential probability ratio test
tells whether such requests are beyond the limit by CHANCE or at a FAULT's rate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from math import log
from statistics import median, quantiles

from kvpatch.verify.plan import Plan, Scene
from kvpatch.verify.script import PASSAGE, Calibration, Comparison, Script

MARGIN = 2
"""The limit is this many times the upper quartile of the noise. In bf16 most
distances are one rounding step, and some are two."""
FLOOR = 1e-3
"""Nor is it below this, however quiet the server."""
CHANCE = 0.25
"""The share of replies beyond that quartile, if warm ones are as noisy as cold."""
FAULT = 0.6
FALSE_ALARM = 0.01
"""The risk of "wrong" by chance in a whole run, were every reply a suspect."""
FALSE_PASS = 0.05
"""The risk of clearing a suspect that recurs at a fault's rate."""
REPLAYS = 30
"""The most for one scene."""
_UNSALTED = (
    "cold requests hit the cache, so a gateway drops `cache_salt` or a KV connector "
    "ignores it: try without that"
)


class Verdict(str, Enum):
    RIGHT = "right"
    WRONG = "wrong"
    CANT_TELL = "can't tell"


@dataclass(frozen=True)
class Scale:
    """What distances mean on this server."""

    noise: float
    limit: float
    signal: float

    @classmethod
    def of(cls, calibration: Calibration) -> "Scale":
        noise = quantiles(calibration.noise, n=4, method="inclusive")[-1]
        limit = max(MARGIN * noise, calibration.resolution, FLOOR)
        return cls(noise, limit, median(calibration.signal))


@dataclass(frozen=True)
class Coverage:
    longest_prompt: int
    """Of those known to have hit."""
    longest_hit: int
    engines: list[int]
    """Those on which a request is known to have hit."""
    resends: int
    resends_hit: int

    @classmethod
    def of(cls, comparisons: Sequence[Comparison]) -> "Coverage":
        hits = [c for c in comparisons if c.warm.hit]
        return cls(
            max((c.prompt_tokens for c in hits), default=0),
            max((c.warm.hit or 0 for c in hits), default=0),
            sorted({c.scene.engine for c in hits}),
            sum(c.kind == "resend" for c in comparisons),
            sum(c.kind == "resend" for c in hits),
        )


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    scale: Scale
    comparisons: list[Comparison]
    """With those of the replays."""
    covered: Coverage


def judge(script: Script, tell: Callable[[str], None]) -> Judgement:
    """Stop at the first conviction. `tell` hears of each replay."""
    plan, scale = script.plan, Scale.of(script.calibrate())
    played: list[Comparison] = []
    replayed: list[Comparison] = []
    doubts = []

    def conclude(verdict: Verdict, reason: str) -> Judgement:
        return Judgement(verdict, reason, scale, played + replayed, Coverage.of(played))

    for scene in plan.scenes:
        comparisons = list(script.play(scene))
        played += comparisons
        if any(comparison.cold.hit for comparison in comparisons):
            return conclude(Verdict.CANT_TELL, _UNSALTED)
        verdict, reason = _retry(script, scale, comparisons, replayed.append, tell)
        if verdict is Verdict.WRONG:
            return conclude(verdict, reason)
        if verdict is Verdict.CANT_TELL:
            doubts.append(reason)
    if doubt := next(iter(doubts), None) or _gap(plan, scale, played):
        return conclude(Verdict.CANT_TELL, doubt)
    agreed = f"all {len(played)} warm replies agree with cold ones"
    if cleared := sum(c.distance > scale.limit for c in played):
        agreed += f", but for {cleared} that replays show to be chance"
    return conclude(Verdict.RIGHT, f"{agreed}. {_coverage(plan, Coverage.of(played))}")


def _retry(
    script: Script,
    scale: Scale,
    comparisons: Sequence[Comparison],
    record: Callable[[Comparison], None],
    tell: Callable[[str], None],
) -> tuple[Verdict, str]:
    """Replay a scene until each of its suspects is cleared, or one is convicted."""
    scene = comparisons[0].scene
    # Each scene, and each of its requests, gets an equal share of the risk.
    risk = FALSE_ALARM / len(script.plan.scenes) / len(comparisons)
    # A suspect's place in the scene -> whether each replay was beyond the limit.
    suspects: dict[int, list[bool]] = {
        place: [] for place, c in enumerate(comparisons) if c.distance > scale.limit
    }
    limits: list[float] = []
    while suspects and len(limits) < REPLAYS:
        tell(f"replay {len(limits) + 1} of {_named(comparisons[min(suspects)])}")
        for place, again in enumerate(islice(script.play(scene), max(suspects) + 1)):
            record(again)
            # This length or engine may be noisier than those of the calibration.
            limit = max(scale.limit, MARGIN * again.noise)
            if (outcomes := suspects.get(place)) is None:
                continue
            outcomes.append(again.distance > limit)
            if _evidence(outcomes) >= -log(risk):
                return Verdict.WRONG, _charge(comparisons[place], scale, outcomes)
            if _evidence(outcomes) <= log(FALSE_PASS):
                del suspects[place]
            if outcomes[-1]:  # One conviction is enough, so spare the later requests.
                break
        limits.append(limit)
    for place, outcomes in suspects.items():
        charge = _charge(comparisons[place], scale, outcomes)
        return Verdict.CANT_TELL, f"{charge}: run again with a new --seed"
    if limits and median(limits) >= scale.signal:
        return Verdict.CANT_TELL, _too_noisy(scene)
    return Verdict.RIGHT, ""


def _evidence(outcomes: Sequence[bool]) -> float:
    """Return the logarithm of how much likelier a fault makes them than chance."""
    beyond, within = log(FAULT / CHANCE), log((1 - FAULT) / (1 - CHANCE))
    return sum(beyond if outcome else within for outcome in outcomes)


def _named(suspect: Comparison) -> str:
    scene = suspect.scene
    engine = f" on engine {scene.engine}" if scene.engine else ""
    return f"a warm {suspect.kind} of a prompt of {scene.length:,} tokens{engine}"


def _charge(suspect: Comparison, scale: Scale, outcomes: Sequence[bool]) -> str:
    return (
        f"{_named(suspect)} is {suspect.distance:.2g} from cold, where the limit is "
        f"{scale.limit:.2g}, and beyond it in {sum(outcomes)} of {len(outcomes)} "
        "replays with other tokens"
    )


def _too_noisy(scene: Scene) -> str:
    return (
        f"at {scene.length:,} tokens, the noise between cold runs would hide "
        f"{PASSAGE} wrong ones: try with less load"
    )


def _gap(plan: Plan, scale: Scale, played: Sequence[Comparison]) -> str | None:
    """Return why replies that all agree are still no pass."""
    covered = Coverage.of(played)
    most_resends_hit = 2 * covered.resends_hit > covered.resends
    resends = [c for c in played if c.kind == "resend"]
    longest = max(scene.length for scene in plan.scenes)
    missed = sorted(set(range(plan.engines or 1)) - set(covered.engines))
    if scale.signal <= scale.limit:
        return _too_noisy(plan.scenes[0])
    if not most_resends_hit and any(c.warm.hit is None for c in resends):
        return "too few hits were reported: serve with --enable-prompt-tokens-details"
    if not most_resends_hit:
        return (
            f"only {covered.resends_hit} of {covered.resends} resends hit the cache: "
            "try one replica, with prefix caching on and no gateway"
        )
    if missed:
        return f"no request is known to have hit on engine {missed[0]}: run again"
    if covered.longest_prompt < longest:
        return f"no prompt of {longest:,} tokens hit: try a smaller --length"
    if plan.window and covered.longest_hit < plan.window:
        return f"no hit passed the sliding window: give --length {plan.window}"
    return None


def _coverage(plan: Plan, covered: Coverage) -> str:
    engines = {None: "the first engine, of an unknown number", 1: "the one engine"}
    return (
        f"That covers prompts of up to {covered.longest_prompt:,} tokens (so no "
        f"window longer than {covered.longest_hit:,}) and "
        f"{engines.get(plan.engines, f'each of {plan.engines} engines')}; "
        f"{covered.resends_hit} of {covered.resends} resends hit"
    )
