"""What a probe is, and the list of them all."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

from kvpatch.check.probes import needs
from kvpatch.series import Severity


class Kind(str, Enum):
    FAULT = "fault"
    FEATURE = "feature"


class Result(str, Enum):
    PRESENT = "present"
    ABSENT = "absent"
    UNKNOWN = "unknown"


Seen = tuple[bool, str]
"""Whether the fault or feature is there, and what was seen."""


@dataclass(frozen=True)
class Probe:
    name: str
    kind: Kind
    summary: str
    patches: tuple[str, ...]
    """The patches that cure the fault or bring the feature."""
    run: Callable[[], Seen]
    needs: tuple[str, ...] = ()
    """What a deployment must have to reach the fault, from `needs`."""
    severity: Severity | None = None
    """The fault's own, where its patch also mends something worse."""
    incidental: tuple[str, ...] = ()
    """What the probe's own layout has besides, and the fault may do without."""


PROBES: list[Probe] = []


class _Ended(Exception):
    """Carries a probe's answer out of `crash`."""


def _probe(
    kind: Kind,
    *patches: str,
    needs: str = "",
    incidental: str = "",
    severity: Severity | None = None,
) -> Callable[[Callable[[], Seen | None]], None]:
    """Register a function, which gives the probe its name and its summary.

    `needs` and `incidental` name constants of `needs.py`, with spaces between. Any
    exception that the function lets out means "unknown", and no answer "absent".
    """
    needed, others = (tuple(map(_need, x.split())) for x in (needs, incidental))

    def register(function: Callable[[], Seen | None]) -> None:
        @functools.wraps(function)
        def run() -> Seen:
            try:
                return function() or (False, "no error")
            except _Ended as end:
                return end.args

        summary = " ".join((inspect.getdoc(run) or "").partition("\n\n")[0].split())
        name = run.__name__.replace("_", "-")
        PROBES.append(
            Probe(name, kind, summary, patches, run, needed, severity, others)
        )

    return register


_need = vars(needs).__getitem__
fault = functools.partial(_probe, Kind.FAULT)
feature = functools.partial(_probe, Kind.FEATURE)


def describe(error: BaseException) -> str:
    """Return one line: the exception, and the function that raised it."""
    text = " ".join(str(error).split())[:200]
    where = traceback.extract_tb(error.__traceback__)[-1].name
    return f"{type(error).__name__} in {where}" + (f": {text}" if text else "")


class Inconclusive(Exception):
    """The probe's set-up did not behave as on any known release."""


def require(condition: bool, otherwise: str) -> None:
    """Check a probe's premise, so that a broken set-up can't pass for an answer."""
    if not condition:
        raise Inconclusive(otherwise)


@contextmanager
def crash(
    *errors: type[Exception], refusal: type[Exception] | tuple[()] = ()
) -> Iterator[None]:
    """End the probe at `errors`, which are the fault, or at a sound `refusal`."""
    try:
        yield
    except errors as error:
        raise _Ended(True, describe(error)) from error
    except refusal as error:
        raise _Ended(False, f"refused: {describe(error)}") from error
