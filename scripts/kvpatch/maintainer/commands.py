"""The maintainer's commands, from their options to their reports."""

from argparse import Namespace

from kvpatch.check.run import run_probes, select_probes
from kvpatch.command import Command
from kvpatch.errors import Exit, note
from kvpatch.fetch import sdist_path
from kvpatch.files import replace_file
from kvpatch.maintainer import catalog
from kvpatch.maintainer.backport import Step, backport_patches, run_tests
from kvpatch.maintainer.rebase import Need, needs, rebase_series, start_pin
from kvpatch.maintainer.work import export_series, import_series
from kvpatch.pins import get_pin
from kvpatch.report import Report, columns
from kvpatch.series import require_series
from kvpatch.target import find_target

_FOR_PROBES = "an interpreter with vLLM's dependencies, for the probes"


def declare(parser: Command) -> None:
    command = parser.add("fetch", fetch, json=False)
    command.pin()

    command = parser.add("import", import_, json=False)
    command.pin()
    command.flag("--force", "discard work that is not exported")

    command = parser.add("export", export, json=False)
    command.pin()
    command.flag("--check", "write nothing, and exit 1 if a file would change")
    command.flag("--force", "overwrite changes to patches/ since the last import")
    command.flag("--share", "fixes tier: name other releases' files wherever they fit")

    command = parser.add("backport", backport)
    command.pin("the series to take from (default: the nearest that has the patch)")
    command.value("names", "NAME", "patches, in order", nargs="+")
    command.value("--to", "VERSION", "the releases", nargs="+", required=True)
    command.flag("--no-test", "don't run the patches' tests")

    command = parser.add("rebase", rebase)
    command.pin("the series to start from (default: the main pin)")
    command.value("version", "VERSION", "the new vLLM release")
    text = "the checksum of its sdist (default: the package index's)"
    command.value("--sha256", "SHA256", text, str.lower)
    command.python(_FOR_PROBES)

    command = parser.add("catalog", write_catalog, json=False)
    command.flag("--probe", "run `check` on every patched release, for a few minutes")
    command.python(_FOR_PROBES)


def fetch(args: Namespace) -> Report:
    """Download a pin's sdist.

    Uses pip's index, verifies the sha256 and prints the cached file's path.
    """
    return Report([str(sdist_path(get_pin(args.pin)))])


def import_(args: Namespace) -> Report:
    """Lay down .work/v<pin>: the release plus one commit a patch.

    Brings an existing tree up to date, and keeps work that is not exported.
    """
    return Report([str(import_series(get_pin(args.pin), force=args.force))])


def export(args: Namespace) -> Report:
    """Write the commits in .work/v<pin> to patches/v<pin>.

    Each commit names its file with a `Patch-Name: NAME` line. Prints the files that
    change.
    """
    pin = get_pin(args.pin)
    changed = export_series(pin, check=args.check, force=args.force, share=args.share)
    if changed and args.check:
        note(f"these differ from an export: run `kvpatch export --pin {pin.version}`")
    code = Exit.DIFFERS if changed and args.check else Exit.OK
    return Report([str(path) for path in changed], code=code)


def write_catalog(args: Namespace) -> Report:
    """Write docs/patches.md from the patches.

    Its table of the faults that stay on each release changes only with --probe.
    """
    staying = catalog.probe_staying(args.python) if args.probe else None
    replace_file(catalog.page_path(), catalog.page(staying).encode())
    return Report([str(catalog.page_path())])


def rebase(args: Namespace) -> Report:
    """Start a new pin from an existing series.

    Says which patches the new release no longer needs, by their probes and their tests,
    then runs git rebase in .work/v<VERSION>. After a conflict, finish the rebase there
    and export.
    """
    old = get_pin(args.pin)
    require_series(old)
    new = start_pin(old, args.version, args.sha256)
    tree = new.work_tree
    note(f"running the probes on stock {new.version}")
    findings = run_probes(find_target(tree, args.python), select_probes(()))
    verdicts = needs(old, new, findings)
    having = {need: [n for n in verdicts if verdicts[n] is need] for need in Need}
    result = rebase_series(old, new)

    told = [need for need in Need if need is not Need.NEEDED]
    rows = [(need.value, name) for need in told for name in having[need]]
    rows += [("dropped (already upstream)", name) for name in result.dropped]
    lines = columns(rows)
    if result.stopped_at:
        lines += [
            f"{result.stopped_at} conflicts in {', '.join(result.conflicts)}.",
            f"In {tree}, resolve it and run `git rebase --continue` (or --skip).",
            f"Then run `kvpatch export --pin {new.version}`.",
        ]
    else:
        export_series(new)
        lines.append(f"Wrote {new.folder}.")
    lines.append(
        "A patch that merges may still be broken: judge the series with "
        f"`scripts/test --rebased {new.version}`."
    )
    fields = {
        "pin": new.version,
        "path": str(tree),
        "no_longer_needed": having[Need.NEEDLESS],
        "tests_fail": having[Need.TESTS_FAIL],
        "unknown": having[Need.UNKNOWN],
        **vars(result),
    }
    return Report(lines, fields, Exit.CONFLICT if result.stopped_at else Exit.OK)


def backport(args: Namespace) -> Report:
    """Try patches on other releases.

    Cherry-picks each in .work/v<VERSION>, exports it and runs its tests. After a
    conflict, finish the cherry-pick there and run the same command again. A release
    with no series gets one, for fixes only.
    """
    source = get_pin(args.pin) if args.pin else None
    names = list(dict.fromkeys(args.names))
    done = [b for to in args.to for b in backport_patches(names, to, source)]
    conflicts = {b.pin: b for b in done if b.result is Step.CONFLICT}
    # A release that stopped is tested by the run that finishes it.
    carried = [
        b for b in done if b.pin not in conflicts and b.result is not Step.UPSTREAM
    ]
    passed = run_tests(carried) if carried and not args.no_test else None

    lines = columns([(b.pin.version, b.result.value, b.name) for b in done])
    code = Exit.OK
    if passed:
        lines.append("Their tests fail without them and pass with them.")
    elif passed is not None:
        code = Exit.DIFFERS
        lines.append(
            "Tests failed, as shown above. Mend or drop the commit in .work/v<VERSION>,"
            " and run `kvpatch export --pin VERSION`."
        )
    for stopped in conflicts.values():
        code = Exit.CONFLICT
        lines += [
            f"{stopped.name} conflicts in {', '.join(stopped.conflicts)}.",
            (
                f"In {stopped.pin.work_tree}, resolve it and run "
                "`git cherry-pick --continue`. Then run this command again."
            ),
        ]
    backports = [vars(b) | {"pin": b.pin.version} for b in done]
    return Report(lines, {"backports": backports, "tests_passed": passed}, code)
