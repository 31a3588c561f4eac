"""Stock beside patched: the same requests through both, and what each reuses."""

import json
import random
import shlex
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kvpatch import report
from kvpatch.command import Command, whole_number
from kvpatch.errors import Unavailable
from kvpatch.pins import Pin, get_pin
from kvpatch.series import read_series
from kvpatch.sim import Group, Layout, Simulator
from kvpatch.sim.simulator import REPLY_TOKEN
from rig import bootstrap, environment, kernels, models, overlay, trees
from rig.engine import TOLERANCE, Engine, Reply
from rig.stack import drafters
from rig.stack.engine import Stack, offloading

BLOCK = 512
UNIT = 16
PROMPT = 1000
REPEATS = 5
_DRAFTED_TOKENS = 4
_LAYOUT = (Group("full", BLOCK), Group("swa", BLOCK, models.WINDOW))
_HIT, _TIME = "cached tokens", "first token, ms"
_GAP, _DRAFT_GAP = "logprobs against cold", "drafter against cold"
_FORMATS = {_HIT: "d", _TIME: ".0f", _GAP: ".1e", _DRAFT_GAP: ".1e"}
Figures = dict[str, float]
"""Of one case on one side, by column."""
# --model -> the rig's name for it, and what it is.
_SERVED = {
    "gemma": ("gemma3", "a Gemma 3 (full and sliding-window attention)"),
    "mamba": ("nemotronh_swa", "a Nemotron-H (Mamba2 and sliding-window attention)"),
}


@dataclass(frozen=True)
class Case:
    name: str
    earlier: list[int]
    prompt: list[int]
    reply_length: int = 0
    """If set, `prompt` follows `earlier` and a reply of this length."""

    def follow_up(self, reply: Sequence[int] = ()) -> list[int]:
        """With no `reply`, it is the simulator's."""
        reply = reply or [REPLY_TOKEN] * self.reply_length
        history = [*self.earlier, *reply] if self.reply_length else []
        return history + self.prompt


def cases() -> Iterator[Case]:
    def text(seed: int, length: int) -> list[int]:
        return random.Random(seed).choices(range(3, models.VOCABULARY), k=length)

    yield Case("the same prompt again", text(0, PROMPT), text(0, PROMPT))
    yield Case("the prompt and 120 more", text(1, PROMPT), text(1, PROMPT + 120))
    yield Case("a 400-token prompt again", text(2, 400), text(2, 400))
    yield Case("700, a reply of 40, 20 more", text(3, 700), text(4, 20), 40)


def _warm(llm: Engine, case: Case, count: int, salt: str) -> tuple[list[int], Reply]:
    """Send the earlier request; return the prompt that follows it, and its reply."""
    (earlier,) = llm.generate([case.earlier], case.reply_length or 1, salt)
    prompt = case.follow_up(earlier.tokens)
    return prompt, llm.generate([prompt], count, salt)[0]


def _on_engine(library: Path, tree: Path, unit: int | None) -> Iterator[Figures]:
    model = models.build("gemma3")
    with Engine(tree, library, model, block_size=BLOCK, prefix_match_unit=unit) as llm:
        for case in cases():
            runs = [_warm(llm, case, 1, f"repeat {n}") for n in range(REPEATS)]
            cold, warm = llm.cold(runs[0][0]), [reply for _, reply in runs]
            yield {
                _HIT: min(reply.cached_tokens for reply in warm),
                _TIME: 1000 * statistics.median(reply.seconds for reply in warm),
                _GAP: max(reply.distance(cold) for reply in warm),
            }


def _on_stack(
    library: Path, tree: Path, unit: int | None, **options: Any
) -> Iterator[Figures]:
    """Nothing is timed: Triton's interpreter would take nearly all of it."""
    options |= {"block_size": BLOCK, "prefix_match_unit": unit}
    options |= {"speculative_config": drafters.dflash(), "max_model_len": 3 * BLOCK}
    with Stack(tree, library, models.build("nemotronh"), **options) as llm:
        for case in cases():
            prompt, warm = _warm(llm, case, _DRAFTED_TOKENS, "once")
            cold = llm.cold(prompt, _DRAFTED_TOKENS)
            gaps = {_GAP: warm.distance(cold), _DRAFT_GAP: warm.draft_distance(cold)}
            yield {_HIT: warm.cached_tokens, **gaps}


def _on_scheduler(tree: Path, unit: int | None) -> Iterator[Figures]:
    with environment.side_on(tree) as side:
        yield from (side.call(_schedule, case, unit) for case in cases())


def _schedule(case: Case, unit: int | None) -> Figures:
    simulator = Simulator(Layout(_LAYOUT, unit))
    overlay.assert_tree()
    simulator.serve(case.earlier, case.reply_length or 1)
    return {_HIT: simulator.serve(case.follow_up())}


def _compare(pin: Pin, run: Callable[..., Iterator[Figures]], *about: str) -> float:
    """Print a table, and return the largest gap between a warm and a cold reply."""
    print("", *about, sep="\n", flush=True)
    with bootstrap.step("running stock and patched"):
        # Stock refuses a unit for these layouts.
        stock = list(run(trees.stock(pin), None))
        patched = list(run(trees.patched(pin), UNIT))
    pair, heads = "{:>9}{:>9}".format, list(stock[0])
    rows = [
        ["", "", *heads],
        ["request", "tokens", *[pair("stock", "patched")] * len(heads)],
    ]
    for case, *sides in zip(cases(), stock, patched, strict=True):
        cells = (pair(*(format(s[h], _FORMATS[h]) for s in sides)) for h in heads)
        rows.append([case.name, str(len(case.follow_up())), *cells])
    print("", *report.columns(rows, 1), sep="\n", flush=True)
    return max(row.get(gap, 0) for row in stock + patched for gap in (_GAP, _DRAFT_GAP))


def main() -> int:
    parser = Command(
        prog="scripts/demo",
        description="Patch vLLM, then send the same requests to stock and to patched "
        "on the real CPU engine, and with a drafter on the GPU's model runner. "
        "The first run sets everything up and caches it.",
        epilog="The exit status is 1 if a warm reply differs from a cold one.",
    )
    parser.pin()
    parser.flag("--no-engine", "build no kernels: show only the real scheduler's hits")
    parser.flag(
        "--serve",
        "start a patched OpenAI-compatible server on loopback, with a tiny model. "
        "Flags that are not listed here go to `vllm serve`",
    )
    parser.value(
        "--model", "gemma|mamba", "for --serve (default: gemma)", choices=_SERVED
    )
    text = "for --serve (default: any that is free)"
    parser.value("--port", "PORT", text, whole_number(0, 65535), default=0)
    args, flags = parser.parse_known_args()
    flags = [flag for flag in flags if flag != "--"]
    if not args.serve and (flags or args.model):
        parser.error(f"only --serve takes {shlex.join(flags) or '--model'}")
    if {"--host", "--uds", "--port"} & {flag.partition("=")[0] for flag in flags}:
        parser.error("the server stays on loopback, and --port goes before any --")
    if args.serve and args.no_engine:
        parser.error("--serve needs the engine")
    pin = get_pin(args.pin)
    bootstrap.enter()
    if args.serve:
        return _serve(pin, args.port, args.model or "gemma", flags)
    return _demo(pin, args.no_engine)


def _serve(pin: Pin, port: int, model: str, flags: list[str]) -> int:
    from rig.server import Server  # It needs what the set-up installs.

    name, description = _SERVED[model]
    ours = [f"--block-size={BLOCK}", f"--prefix-match-unit={UNIT}"]
    options: dict[str, Any] = {"flags": ours + flags, "served_model_name": "tiny"}
    options |= {"skip_tokenizer_init": False}
    paths = trees.patched(pin), kernels.build(pin), models.build(name)
    with bootstrap.step("starting vllm serve"):
        server = Server(*paths, port, **options)
    with server:
        print(f"\nPatched vLLM {pin.version} is serving at {server.url}.")
        print(f"It is {description} with random weights, so its replies are noise.")
        print(f"Its flags, of which the later win: {shlex.join(ours + flags)}")
        print("Send this twice, and compare `cached_tokens`:\n")
        message = {"role": "user", "content": "Is this cached to the unit? " * 7}
        body = shlex.quote(json.dumps({"messages": [message], "max_tokens": 8}))
        print(f"curl -s {server.url}/v1/chat/completions \\")
        print(f"  -H 'Content-Type: application/json' -d {body}")
        print("\nStock caches no prompt shorter than a block.")
        print("Ctrl-C stops the server.", flush=True)
        try:
            server.wait()
        except KeyboardInterrupt:
            return 0
        raise server.failure("it has stopped")


def _demo(pin: Pin, no_engine: bool) -> int:
    trees.stock(pin)
    environment.preload()
    layout = (
        f"Full and sliding-window attention, window {models.WINDOW}, block {BLOCK}."
    )
    print(f"vLLM {pin.version}, stock beside patched.")
    print(f"Patched runs with --prefix-match-unit {UNIT}, which stock refuses here.")
    try:
        library = None if no_engine else kernels.build(pin)
    except Unavailable as reason:
        library = None
        print(f"The engine can't run here: {reason}")
    if library is None:
        _compare(pin, _on_scheduler, "The real scheduler, with no model.", layout)
        return 0
    title = (
        f"The real CPU engine, with a tiny Gemma 3. Each time is a median of {REPEATS}."
    )
    gap = _compare(pin, partial(_on_engine, library), title, layout)
    about = [
        "The GPU's model runner, under Triton's interpreter, with a tiny Nemotron-H.",
        "Mamba and full attention, beside a sliding-window DFlash drafter.",
    ]
    on_stack = partial(_on_stack, library)
    if any(patch.name == "offload-unit-blocks" for patch in read_series(pin)):
        on_stack = partial(on_stack, tensor_parallel_size=2, **offloading())
        about.append("Two tensor-parallel ranks, behind CPU offload.")
    gap = max(gap, _compare(pin, on_stack, *about))
    if gap > TOLERANCE:
        print(f"\nWrong: a warm reply is over {TOLERANCE} from the same request cold.")
        return 1
    print(f"\nRight: each warm reply is within {TOLERANCE} of the same request cold.")
    return 0
