"""`vllm serve`'s flags, read by vLLM's own parser."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kvpatch.errors import KvpatchError, UsageError
from kvpatch.sim.capabilities import has_module, vllm


def parse_flags(model: str, flags: Sequence[str], strict: bool) -> argparse.Namespace:
    """Unless `strict`, pass over flags that this vLLM lacks: the series adds some."""

    def refuse(message: str) -> NoReturn:
        reason = " ".join(message.split())
        raise UsageError(f"vllm serve would refuse its flags: {reason}")

    places = (f"entrypoints.{name}" for name in ("common", "launchers", "openai"))
    modules = (f"{place}.cli_args" for place in filter(has_module, places))
    module = vllm(next(filter(has_module, modules)))
    parser = module.make_arg_parser(
        vllm("utils.argparse_utils").FlexibleArgumentParser()
    )
    parser.error = refuse
    if not strict:
        known = parser.parse_known_args
        parser.parse_known_args = lambda *args, **more: (known(*args, **more)[0], [])
    try:
        args = parser.parse_args([model, *flags])
    except SystemExit:
        message = "`vllm serve --help` lists the flags that go after --"
        raise UsageError(message) from None
    except (KvpatchError, ImportError):
        raise
    except Exception as error:  # From reading the file that --config names.
        refuse(str(error))
    if args.pipeline_parallel_size < 1:  # `make_config` hides it from vLLM.
        refuse("give --pipeline-parallel-size 1 or more")
    args.model = model
    return args


def inspect_classes_here() -> list[Exception]:
    """vLLM inspects a model's class in a new interpreter, which would lack our set-up.

    It only logs what goes wrong there, so the list that is returned collects that.
    """
    failures: list[Exception] = []

    def inspect(work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            failures.append(error)
            raise

    vllm("model_executor.models.registry")._run_in_subprocess = inspect
    return failures
