"""The command lines of the commands that read or change a vLLM."""

from kvpatch.command import Command, Commands
from kvpatch.installer import commands

_PIN_OR_BEST = (
    "use the series for this release, or `best` for the one that brings the most "
    "wrong-output fixes (default: from vLLM's version)"
)


def _add_choice(command: Command) -> None:
    command.flag("--fixes", "every fix, and no feature but those of --only")
    command.names("--skip", "not this patch, nor those that require it")


def declare(parser: Commands) -> None:
    command = parser.add(
        "list",
        commands.list_patches,
        "list the patches of a pin",
        "Shows what each does, its severity, its upstream status and what it requires.",
    )
    command.pin()

    command = parser.add(
        "apply",
        commands.apply,
        "patch an installed vLLM or a git checkout",
        "In an install only vllm/ changes. A checkout gets one commit a patch, with "
        "tests and docs, merged three-way if it has drifted. Without --what-fits, "
        "every patch goes in or nothing changes, and a second run changes nothing.",
    )
    command.target()
    command.pin(_PIN_OR_BEST)
    command.names("--only", "only this patch and those that it requires")
    _add_choice(command)
    command.flag("--what-fits", "leave out what conflicts, and list it by severity")
    command.flag("--dry-run", "check everything and write nothing")
    command.flag("--signoff", "checkout: add your Signed-off-by to each commit")
    command.flag("--force", "install: patch files that were edited since installing")

    command = parser.add(
        "status",
        commands.status,
        "say whether each patch is applied, absent or conflicting",
        "Judges by the files' content. Exits 0 only if every patch is applied.",
    )
    command.target()
    command.pin(_PIN_OR_BEST)
    command.names("--only", "only this patch and those that it requires")
    _add_choice(command)

    command = parser.add(
        "revert",
        commands.revert,
        "undo apply",
        "An install gets its exact bytes back. A checkout loses the commits that apply "
        "made if they are on top and not pushed, and otherwise gains commits that "
        "revert them. Your own commits always stay.",
    )
    command.target()
    command.pin(_PIN_OR_BEST)
    command.names("--only", "only this patch, which none that stays may require")
    command.flag("--dry-run", "check everything and write nothing")
    command.flag("--force", "install: discard edits made to patched files")

    command = parser.add(
        "propose",
        commands.propose,
        "put a patch on a new branch of your fork, for a pull request",
        "The branch starts at HEAD, and gets the patch and those that it requires. You "
        "are their author, and their messages lose this project's trailers.",
    )
    command.add_argument("name", metavar="NAME", help="the patch")
    command.target()
    command.pin("use the series for this release (default: the nearest to the fork)")
    command.add_argument("--branch", help="the new branch (default: NAME)")
    command.flag("--signoff", "add your Signed-off-by to each commit")
