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

from kvpatch.errors import Exit, KvpatchError
from kvpatch.pins import get_pin
from kvpatch.sim import Group, Layout, Simulator
from kvpatch.traffic.options import whole_number
from rig import bootstrap, environment, kernels, models, overlay, preload, trees
from rig.engine import TOLERANCE, Engine, EngineError
from rig.server import Server

PAGE = 512
UNIT = 16
PROMPT = 1000
REPEATS = 5
_LAYOUT = (Group("full", PAGE), Group("swa", PAGE, models.WINDOW))


@dataclass(frozen=True)
class Case:
    name: str
    earlier: list[int]
    prompt: list[int]


@dataclass(frozen=True)
class Measure:
    cached_tokens: int
    seconds: float | None = None
    distance: float | None = None


def cases() -> Iterator[Case]:
    def text(seed: int, length: int) -> list[int]:
        return random.Random(seed).choices(range(3, models.VOCABULARY), k=length)

    yield Case("the same prompt again", text(0, PROMPT), text(0, PROMPT))
    yield Case("the prompt and 120 more", text(1, PROMPT), text(1, PROMPT + 120))
    yield Case("a 400-token prompt again", text(2, 400), text(2, 400))


def on_engine(tree: Path, library: Path, unit: int | None) -> list[Measure]:
    measures = []
    model = models.build("gemma3")
    with Engine(tree, library, model, block_size=PAGE, prefix_match_unit=unit) as llm:
        for case in cases():
            warm = []
            for repeat in range(REPEATS):
                llm.generate([case.earlier], salt=f"repeat {repeat}")
                warm += llm.generate([case.prompt], salt=f"repeat {repeat}")
            cold = llm.cold(case.prompt)
            measures.append(
                Measure(
                    min(reply.cached_tokens for reply in warm),
                    statistics.median(reply.seconds for reply in warm),
                    max(reply.distance(cold) for reply in warm),
                )
            )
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
        simulator.serve(case.earlier)
        measures.append(Measure(simulator.serve(case.prompt)))
    return measures


def table(stock: Sequence[Measure], patched: Sequence[Measure]) -> str:
    columns: dict[str, Callable[[Any], str]] = {
        "cached tokens": lambda m: f"{m.cached_tokens}"
    }
    if stock[0].seconds is not None:
        columns["first token, ms"] = lambda m: f"{m.seconds * 1000:.0f}"
        columns["logprobs against cold"] = lambda m: f"{m.distance:.1e}"
    lines = [
        " " * 32 + "".join(f"{title:>23}" for title in columns),
        f"{'request':25}{'tokens':>7}" + f"{'stock':>14}{'patched':>9}" * len(columns),
    ]
    for case, before, after in zip(cases(), stock, patched, strict=True):
        cells = (f"{show(before):>14}{show(after):>9}" for show in columns.values())
        lines.append(f"{case.name:25}{len(case.prompt):7}{''.join(cells)}")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/demo",
        description="Patch vLLM, then send the same requests to stock and to patched "
        "on the real CPU engine. The first run sets everything up and caches it.",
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
        help="start a patched OpenAI-compatible server on loopback, with a tiny model",
    )
    parser.add_argument(
        "--port",
        type=whole_number(0, 65535),
        default=0,
        help="for --serve (default: any that is free)",
    )
    args = parser.parse_args()
    if args.serve and args.no_engine:
        parser.error("--serve needs the engine")
    try:
        if args.serve:
            return _serve(args.pin, args.port)
        return _demo(args.pin, args.no_engine)
    except KvpatchError as error:
        print(f"scripts/demo: {error}", file=sys.stderr)
        return error.code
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


def _serve(version: str | None, port: int) -> int:
    pin = get_pin(version)
    bootstrap.enter()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with bootstrap.step(f"patching vLLM {pin.version}"):
        tree = trees.patched(pin)
    options: dict[str, Any] = {"block_size": PAGE, "prefix_match_unit": UNIT}
    options |= {"skip_tokenizer_init": False, "return_tokens_as_token_ids": False}
    try:
        library = kernels.build(pin)
        with bootstrap.step("starting vllm serve"):
            model = models.build("gemma3")
            server = Server(
                tree, library, model, port, served_model_name="tiny", **options
            )
    except (kernels.KernelsUnavailable, EngineError, OSError) as reason:
        raise KvpatchError(Exit.ENVIRONMENT, f"no server starts: {reason}") from None
    with server:
        print(f"\nPatched vLLM {pin.version} is serving `tiny` at {server.url}.")
        print("It is a Gemma 3 with random weights, so its replies are noise.")
        print(f"Its blocks hold {PAGE} tokens, and --prefix-match-unit is {UNIT}.")
        print("Send this twice, and compare `cached_tokens`:\n")
        print(request_to_try(server.url))
        print(
            "\nStock would cache none of so short a prompt. Ctrl-C stops.", flush=True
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
        # Stock refuses a unit for this layout.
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
    print(f"\n{table(stock, patched)}")
    if any((measure.distance or 0) > TOLERANCE for measure in stock + patched):
        print(f"\nA warm reply is more than {TOLERANCE} from the cold one.")
        return 1
    return 0
