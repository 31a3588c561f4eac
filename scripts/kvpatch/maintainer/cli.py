"""The command lines of the commands that maintain a series."""

from kvpatch.command import Commands
from kvpatch.maintainer import commands

_FOR_PROBES = "an interpreter with vLLM's dependencies, for the probes"


def declare(parser: Commands) -> None:
    command = parser.add(
        "fetch",
        commands.fetch,
        "download a pin's sdist",
        "Uses pip's index, verifies the sha256 and prints the cached file's path.",
        json=False,
    )
    command.pin()

    command = parser.add(
        "import",
        commands.import_,
        "lay down .work/v<pin>: the release plus one commit a patch",
        "Brings an existing tree up to date, and keeps work that is not exported.",
        json=False,
    )
    command.pin()
    command.flag("--force", "discard work that is not exported")

    command = parser.add(
        "export",
        commands.export,
        "write the commits in .work/v<pin> to patches/v<pin>",
        "Each commit names its file with a `Patch-Name: NAME` line. Prints the files "
        "that change.",
        json=False,
    )
    command.pin()
    command.flag("--check", "write nothing, and exit 1 if a file would change")
    command.flag("--force", "overwrite changes to patches/ since the last import")
    command.flag("--share", "fixes tier: name other releases' files wherever they fit")

    command = parser.add(
        "backport",
        commands.backport,
        "try patches on other releases",
        "Cherry-picks each in .work/v<VERSION>, exports it and runs its tests. After "
        "a conflict, finish the cherry-pick there and run the same command again. A "
        "release with no series gets one, for fixes only.",
    )
    command.pin("the series to take from (default: the nearest that has the patch)")
    command.add_argument("names", nargs="+", metavar="NAME", help="patches, in order")
    command.add_argument(
        "--to", nargs="+", required=True, metavar="VERSION", help="the releases"
    )
    command.flag("--no-test", "don't run the patches' tests")

    command = parser.add(
        "rebase",
        commands.rebase,
        "start a new pin from an existing series",
        "Says which patches the new release no longer needs, by their probes and their "
        "tests, then runs git rebase in .work/v<VERSION>. After a conflict, finish the "
        "rebase there and export.",
    )
    command.pin("the series to start from (default: the main pin)")
    command.add_argument("version", metavar="VERSION", help="the new vLLM release")
    command.add_argument(
        "--sha256",
        type=str.lower,
        help="the checksum of its sdist (default: the package index's)",
    )
    command.python(_FOR_PROBES)

    command = parser.add(
        "catalog",
        commands.write_catalog,
        "write docs/patches.md from the patches",
        "Its table of the faults that stay on each release changes only with --probe.",
        json=False,
    )
    command.flag("--probe", "run `check` on every patched release, for a few minutes")
    command.python(_FOR_PROBES)
