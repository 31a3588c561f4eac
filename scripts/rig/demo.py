"""Stock beside patched: the same requests through both, and what each reuses."""

import argparse
import json
import logging
import multiprocessing
import random
import shlex
import signal
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvpatch import report
from kvpatch.errors import Exit, KvpatchError
from kvpatch.pins import Pin, get_pin
from kvpatch.series import read_series
from kvpatch.sim import Group, Layout, Simulator
from kvpatch.sim.simulator import REPLY_TOKEN
from kvpatch.traffic.options import whole_number
from rig import bootstrap, environment, kernels, models, overlay, preload, trees
from rig.engine import TOLERANCE, Engine, EngineError
from rig.server import Server
from rig.stack import drafters
from rig.stack.engine import Stack, offloading

PAGE = 512
UNIT = 16
PROMPT = 1000
REPEATS = 5
_DRAFTED_TOKENS = 4
_LAYOUT = (Group("full", PAGE), Group("swa", PAGE, models.WINDOW))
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

    @property
    def length(self) -> int:
        return len(self.follow_up([0] * self.reply_length))

    def follow_up(self, reply: Sequence[int]) -> list[int]:
        history = [*self.earlier, *reply] if self.reply_length else []
        return history + self.prompt

    def prepare(self, llm: Engine, salt: str | None = None) -> list[int]:
        """Send the earlier request, and return the prompt that is measured."""
        (reply,) = llm.generate([self.earlier], self.reply_length or 1, salt)
        return self.follow_up(reply.tokens)


@dataclass(frozen=True)
class Measure:
    cached_tokens: int
    seconds: float | None = None
    distance: float | None = None
    draft_distance: float | None = None


def cases() -> Iterator[Case]:
    def text(seed: int, length: int) -> list[int]:
        return random.Random(seed).choices(range(3, models.VOCABULARY), k=length)

    yield Case("the same prompt again", text(0, PROMPT), text(0, PROMPT))
    yield Case("the prompt and 120 more", text(1, PROMPT), text(1, PROMPT + 120))
    yield Case("a 400-token prompt again", text(2, 400), text(2, 400))
    yield Case("700, a reply of 40, 20 more", text(3, 700), text(4, 20), 40)


def on_engine(tree: Path, library: Path, unit: int | None) -> list[Measure]:
    measures = []
    model = models.build("gemma3")
    with Engine(tree, library, model, block_size=PAGE, prefix_match_unit=unit) as llm:
        for case in cases():
            warm = []
            for repeat in range(REPEATS):
                prompt = case.prepare(llm, f"repeat {repeat}")
                warm += llm.generate([prompt], salt=f"repeat {repeat}")
            cold = llm.cold(prompt)
            measures.append(
                Measure(
                    min(reply.cached_tokens for reply in warm),
                    statistics.median(reply.seconds for reply in warm),
                    max(reply.distance(cold) for reply in warm),
                )
            )
    return measures


def _on_stack(
    tree: Path, library: Path, unit: int | None, **options: Any
) -> list[Measure]:
    """Nothing is timed: Triton's interpreter would take nearly all of it."""
    options |= {"block_size": PAGE, "prefix_match_unit": unit}
    options |= {"speculative_config": drafters.dflash(), "max_model_len": 3 * PAGE}
    measures = []
    with Stack(tree, library, models.build("nemotronh"), **options) as llm:
        for case in cases():
            prompt = case.prepare(llm)
            warm: Any = llm.generate([prompt], _DRAFTED_TOKENS)[0]
            cold = llm.cold(prompt, _DRAFTED_TOKENS)
            distances = warm.distance(cold), warm.draft_distance(cold)
            measures.append(Measure(warm.cached_tokens, None, *distances))
    return measures


def on_scheduler(tree: Path, unit: int | None) -> list[Measure]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(_schedule, tree, unit).result()


def _schedule(tree: Path, unit: int | None) -> list[Measure]:
    environment.activate(tree)
    logging.disable(logging.WARNING)  # vLLM reports each missing optional module.
    simulator = Simulator(Layout(_LAYOUT, unit))
    overlay.assert_tree()
    measures = []
    for case in cases():
        simulator.serve(case.earlier, case.reply_length or 1)
        prompt = case.follow_up([REPLY_TOKEN] * case.reply_length)
        measures.append(Measure(simulator.serve(prompt)))
    return measures


def table(stock: Sequence[Measure], patched: Sequence[Measure]) -> str:
    columns: dict[str, Callable[[Any], str]] = {
        "cached tokens": lambda m: f"{m.cached_tokens}"
    }
    if stock[0].seconds is not None:
        columns["first token, ms"] = lambda m: f"{m.seconds * 1000:.0f}"
    if stock[0].distance is not None:
        columns["logprobs against cold"] = lambda m: f"{m.distance:.1e}"
    if stock[0].draft_distance is not None:
        columns["drafter against cold"] = lambda m: f"{m.draft_distance:.1e}"
    pair = "{:>9}{:>9}".format
    rows = [
        ["", "", *columns],
        ["request", "tokens", *[pair("stock", "patched")] * len(columns)],
    ]
    for case, before, after in zip(cases(), stock, patched, strict=True):
        cells = (pair(show(before), show(after)) for show in columns.values())
        rows.append([case.name, str(case.length), *cells])
    return "\n".join(report.columns(rows, 1))


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/demo",
        description="Patch vLLM, then send the same requests to stock and to patched "
        "on the real CPU engine, and with a drafter on the GPU's model runner. "
        "The first run sets everything up and caches it.",
        epilog="The exit status is 1 if a warm reply differs from a cold one.",
    )
    parser.add_argument("--pin", help="the vLLM release (default: the main pin)")
    parser.add_argument(
        "--no-engine",
        action="store_true",
        help="build no kernels: show only the hits, from the real scheduler",
    )
    parser.add_argument(
        "--serve",
        action="store_true",
        help="start a patched OpenAI-compatible server on loopback, with a tiny model. "
        "Flags that are not listed here go to `vllm serve`",
    )
    parser.add_argument("--model", choices=_SERVED, help="for --serve (default: gemma)")
    parser.add_argument(
        "--port",
        type=whole_number(0, 65535),
        default=0,
        help="for --serve (default: any that is free)",
    )
    args, flags = parser.parse_known_args()
    flags = [flag for flag in flags if flag != "--"]
    if not args.serve and (flags or args.model):
        parser.error(f"only --serve takes {shlex.join(flags) or '--model'}")
    if {"--host", "--uds", "--port"} & {flag.partition("=")[0] for flag in flags}:
        parser.error(
            "the server stays on loopback; only --port, before any --, moves it"
        )
    if args.serve and args.no_engine:
        parser.error("--serve needs the engine")
    try:
        if args.serve:
            return _serve(args.pin, args.port, args.model or "gemma", flags)
        return _demo(args.pin, args.no_engine)
    except KvpatchError as error:
        print(f"scripts/demo: {error}", file=sys.stderr)
        return error.code
    except EngineError as error:
        print(f"{error}\nscripts/demo: the engine failed", file=sys.stderr)
        return Exit.ENVIRONMENT
    except KeyboardInterrupt:
        return 130


def request_to_try(url: str) -> str:
    body = {
        "messages": [{"role": "user", "content": "Is this cached to the unit? " * 7}],
        "max_tokens": 8,
    }
    return (
        f"curl -s {url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"  -d {shlex.quote(json.dumps(body))}"
    )


def _serve(version: str | None, port: int, model: str, flags: list[str]) -> int:
    pin = get_pin(version)
    bootstrap.enter()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with bootstrap.step(f"patching vLLM {pin.version}"):
        tree = trees.patched(pin)
    name, description = _SERVED[model]
    ours = [f"--block-size={PAGE}", f"--prefix-match-unit={UNIT}"]
    options: dict[str, Any] = {"flags": ours + flags, "served_model_name": "tiny"}
    options |= {"skip_tokenizer_init": False}
    try:
        library = kernels.build(pin)
        with bootstrap.step("starting vllm serve"):
            server = Server(tree, library, models.build(name), port, **options)
    except (kernels.KernelsUnavailable, EngineError, OSError) as reason:
        raise KvpatchError(Exit.ENVIRONMENT, f"no server starts: {reason}") from None
    with server:
        print(f"\nPatched vLLM {pin.version} is serving at {server.url}.")
        print(f"It is {description} with random weights, so its replies are noise.")
        print(f"Its flags, of which the later win: {shlex.join(ours + flags)}")
        print("Send this twice, and compare `cached_tokens`:\n")
        print(request_to_try(server.url))
        print(
            "\nStock caches no prompt shorter than a block. Ctrl-C stops.", flush=True
        )
        try:
            server.wait()
        except KeyboardInterrupt:
            return 0
        raise KvpatchError(Exit.ENVIRONMENT, f"{server.log()[-3000:]}\nit has stopped")


def _demo(version: str | None, no_engine: bool) -> int:
    pin = get_pin(version)
    bootstrap.enter()
    with bootstrap.step(f"patching vLLM {pin.version}"):
        # Stock refuses a unit for these layouts.
        sides = [(trees.stock(pin), None), (trees.patched(pin), UNIT)]
    library = None
    if not no_engine:
        try:
            library = kernels.build(pin)
        except kernels.KernelsUnavailable as reason:
            print(f"The engine can't run here: {reason}")
            print("These are the hits from the real scheduler, with no model.")
    source = "the real CPU engine" if library else "the real scheduler"
    with bootstrap.step(f"running {source}, stock and patched"):
        preload.libraries()
        stock, patched = (
            on_engine(tree, library, unit) if library else on_scheduler(tree, unit)
            for tree, unit in sides
        )
    print(f"\nvLLM {pin.version}, {source}.")
    print(f"Full and sliding-window attention, window {models.WINDOW}, page {PAGE}.")
    print(f"Patched runs with --prefix-match-unit {UNIT}, which stock refuses here.")
    if library:
        print(f"A tiny random Gemma 3; each time is the median of {REPEATS}.")
    print(f"\n{table(stock, patched)}\n", flush=True)
    measures = stock + patched
    if library:
        measures += _show_stack(sides, library, pin)
    distances = [gap for m in measures for gap in (m.distance, m.draft_distance) if gap]
    if max(distances, default=0) > TOLERANCE:
        print(f"A warm reply is more than {TOLERANCE} from the cold one.")
        return 1
    return 0


def _show_stack(
    sides: Sequence[tuple[Path, int | None]], library: Path, pin: Pin
) -> list[Measure]:
    reuses_replies = any(p.name == "offload-unit-blocks" for p in read_series(pin))
    options = {"tensor_parallel_size": 2, **offloading()} if reuses_replies else {}
    with bootstrap.step("running the GPU's model runner, stock and patched"):
        stock, patched = (
            _on_stack(tree, library, unit, **options) for tree, unit in sides
        )
    print("\nThe GPU's model runner, under Triton's interpreter, with the same flags.")
    print("Mamba and full attention, beside a sliding-window DFlash drafter.")
    if reuses_replies:
        print("Two tensor-parallel ranks, behind CPU offload.")
    print("A tiny random Nemotron-H; the drafter's hidden states are compared too.")
    print(f"\n{table(stock, patched)}\n")
    return stock + patched
