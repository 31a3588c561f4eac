"""The `verify` command."""

from argparse import ArgumentTypeError, Namespace

from kvpatch.command import Command, whole_number
from kvpatch.errors import Exit, KvpatchError, Undecided, note
from kvpatch.report import Report
from kvpatch.verify import report
from kvpatch.verify.judge import Verdict, judge
from kvpatch.verify.meter import Meter, cost_of
from kvpatch.verify.plan import LENGTH, make_plan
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


def _positive(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise ArgumentTypeError("give a number above 0, and up to a million")
    return float(text)


def declare(parser: Command) -> None:
    command = parser.add("verify", verify)
    add = command.value
    add("url", "URL", "one vLLM server, such as http://localhost:8000")
    add("--model", "MODEL", "the served model to ask (default: the first)")
    for option, text in [
        ("--length", f"the longest prompts pass this window (default: {LENGTH})"),
        ("--block-size", "the server's largest block (default: from /metrics)"),
        ("--unit", "its --prefix-match-unit (default: from /metrics)"),
    ]:
        add(option, "TOKENS", text, whole_number(1, 1_000_000))
    add("--seed", "SEED", "for the prompts", int, default=0)
    add("--timeout", "SECONDS", "for each request", _positive, default=120)
    add("--time-limit", "SECONDS", "for all of them", _positive, default=3600)
    command.flag("--dry-run", "only say how many tokens it would send")


def verify(args: Namespace) -> Report:
    """Test that a running server says the same from its cache as from nothing.

    Sends a bounded script under salts of its own, and compares warm with cold logprobs.
    Exits 0 for right, 1 for wrong and 7 for can't tell. The API key comes from
    VLLM_API_KEY.
    """
    try:
        return _verify(args)
    except KvpatchError:
        raise
    except Exception as error:  # Python would exit with 1, which means "wrong".
        message = f"verify itself failed, and judged nothing: report {error!r:.200}"
        raise Undecided(message) from error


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
