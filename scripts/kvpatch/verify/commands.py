"""The `verify` command."""

from argparse import Namespace

from kvpatch.errors import Exit, KvpatchError, note
from kvpatch.report import Report
from kvpatch.verify import report
from kvpatch.verify.judge import Verdict, judge
from kvpatch.verify.meter import Meter, cost_of
from kvpatch.verify.plan import make_plan
from kvpatch.verify.script import Script

_CODES = {
    Verdict.RIGHT: Exit.OK,
    Verdict.WRONG: Exit.DIFFERS,
    Verdict.CANT_TELL: Exit.UNKNOWN,
}
_WORDS = (
    "river stone garden window market winter letter doctor engine forest bridge "
    "coffee island mirror pencil summer ticket valley yellow animal bottle castle "
    "dinner family guitar harbor jacket kitchen ladder morning number orange paper "
    "queen rabbit silver table uncle village water apple bread cloud dream earth "
    "field glass horse iron judge knife light music night ocean piano road salt "
    "train voice wheel young black green heavy quick small sweet build carry drink"
)
_WITHOUT_TOKENIZER = list(range(256, 512))


def verify(args: Namespace) -> Report:
    try:
        return _verify(args)
    except KvpatchError:
        raise
    except Exception as error:  # Python would exit with 1, which means "wrong".
        message = f"verify itself failed, and judged nothing: report {error!r:.200}"
        raise KvpatchError(Exit.UNKNOWN, message) from error


def _verify(args: Namespace) -> Report:
    from kvpatch.verify.client import Client  # Only this command needs `requests`.

    client = Client(args.url, args.model, args.timeout, args.time_limit)
    options = args.length, args.block_size, args.unit
    plan = make_plan(client.cache_configs(), client.max_length, *options)
    usual, most = cost_of(plan)
    title = f"{client.model} at {client.name}: blocks of {plan.block}, unit {plan.unit}"
    cost = f"{usual:,} prompt tokens, and at most {most:,} if replies are suspect"
    fields = {
        "url": client.name,
        "model": client.model,
        "block_size": plan.block,
        "unit": plan.unit,
        "engines": plan.engines,
        "seed": args.seed,
        "prompt_tokens": usual,
        "max_prompt_tokens": most,
    }
    if args.dry_run:
        return Report([title, f"It would send {cost}."], fields)
    note(f"sending {cost}")
    words = sorted(set(client.tokenize(_WORDS))) or _WITHOUT_TOKENIZER
    found = judge(Script(Meter(client, usual), plan, words, args.seed), note)
    lines = [title, *report.lines(found, plan.block)]
    return Report(lines, fields | report.fields(found), _CODES[found.verdict])
