"""What each of the maintainer's commands does, and its report."""

from argparse import Namespace

from kvpatch.check.run import run_probes, select_probes
from kvpatch.errors import Exit, note
from kvpatch.fetch import sdist_path
from kvpatch.files import replace_file
from kvpatch.maintainer import catalog
from kvpatch.maintainer.backport import Step, backport_patches, run_tests
from kvpatch.maintainer.needless import Need, needs
from kvpatch.maintainer.rebase import rebase_series, start_pin
from kvpatch.maintainer.work import export_series, import_series
from kvpatch.pins import get_pin
from kvpatch.report import Report, columns
from kvpatch.series import require_series
from kvpatch.target import find_target


def fetch(args: Namespace) -> Report:
    return Report([str(sdist_path(get_pin(args.pin)))])


def import_(args: Namespace) -> Report:
    return Report([str(import_series(get_pin(args.pin), force=args.force))])


def export(args: Namespace) -> Report:
    pin = get_pin(args.pin)
    changed = export_series(pin, check=args.check, force=args.force, share=args.share)
    if changed and args.check:
        note(f"these differ from an export: run `kvpatch export --pin {pin.version}`")
    code = Exit.DIFFERS if changed and args.check else Exit.OK
    return Report([str(path) for path in changed], code=code)


def write_catalog(args: Namespace) -> Report:
    staying = catalog.probe_staying(args.python) if args.probe else None
    replace_file(catalog.page_path(), catalog.page(staying).encode())
    return Report([str(catalog.page_path())])


def rebase(args: Namespace) -> Report:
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
        "dropped": result.dropped,
        "stopped_at": result.stopped_at,
        "conflicts": result.conflicts,
    }
    return Report(lines, fields, Exit.CONFLICT if result.stopped_at else Exit.OK)


def backport(args: Namespace) -> Report:
    source = get_pin(args.pin) if args.pin else None
    names = list(dict.fromkeys(args.names))
    done = [b for to in args.to for b in backport_patches(names, to, source)]
    conflicts = {b.pin: b for b in done if b.step is Step.CONFLICT}
    # A release that stopped is tested by the run that finishes it.
    carried = [
        b for b in done if b.pin not in conflicts and b.step is not Step.UPSTREAM
    ]
    passed = run_tests(carried) if carried and not args.no_test else None

    lines = columns([(b.pin.version, b.step.value, b.name) for b in done])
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
    backports = [
        {
            "pin": b.pin.version,
            "name": b.name,
            "result": b.step.value,
            "conflicts": b.conflicts,
        }
        for b in done
    ]
    return Report(lines, {"backports": backports, "tests_passed": passed}, code)
