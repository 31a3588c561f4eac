"""Put one patch on a branch of a fork, as vLLM wants a pull request."""

from collections.abc import Sequence

from kvpatch.errors import Exit, KvpatchError
from kvpatch.installer.checkout import Checkout
from kvpatch.installer.drift import Drift
from kvpatch.installer.outcome import Outcome
from kvpatch.installer.survey import State
from kvpatch.pins import Pin
from kvpatch.series import Patch

_ASSISTED = "Assisted-by: an AI model"


class Proposal(Checkout):
    def start(
        self,
        branch: str,
        pin: Pin,
        series: Sequence[Patch],
        wanted: Sequence[Patch],
        signoff: bool,
    ) -> Outcome:
        """Switch to a new branch with the user's commits, unless none is needed."""
        self._prepare(dry_run=False)
        user = self._require_identity()
        trailers = [_ASSISTED, f"Signed-off-by: {user}"] if signoff else [_ASSISTED]
        with self._sandbox(pin, series) as box:
            tree = self._store(box, self.head)
            plan = self._survey(box, tree, wanted, Drift(self.target, series))
            for name, why in plan.reasons.items():
                by_hand = self.target.command(
                    "apply", "--pin", pin.version, "--only", name
                )
                raise KvpatchError(
                    Exit.CONFLICT,
                    f"{name} {why}: start from vLLM {pin.version}, or merge it by hand "
                    f"as `{by_hand}` says",
                )
            steps = [
                (
                    "\n".join(
                        [patch.subject, "", patch.description, "", *trailers, ""]
                    ),
                    files,
                )
                for patch, files in plan.steps(box, tree)
            ]
        if steps:
            tip = self._commit(self.head, steps, as_project=False)[-1]
            self.git("switch", "--quiet", "--create", branch, tip)
        return Outcome(
            changed=plan.names(State.ABSENT),
            unchanged=plan.names(State.APPLIED),
            fixed_upstream=plan.names(State.FIXED),
            files_left_out=plan.files_left_out,
        )
