"""Which scheduler class a deployment runs. A plugin's may copy `schedule()`."""

import argparse
from collections.abc import Sequence

from kvpatch.interpreter import evaluate
from kvpatch.target import Target

_PLUGINS = (
    "', '.join(sorted("
    "importlib.metadata.entry_points(group='vllm.platform_plugins').names))"
)


def in_flags(flags: Sequence[str]) -> str | None:
    """Return the class that these flags of `vllm serve` name."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--scheduler-cls", "--scheduler_cls", nargs="?")
    return parser.parse_known_args(flags)[0].scheduler_cls


def remark(target: Target, scheduler_cls: str | None) -> str:
    """Say which class was probed, unless vLLM's own is the only one in question."""
    if scheduler_cls:
        return (
            f"Probed with {scheduler_cls}. A patch can't mend code that this class "
            "copied from vLLM's scheduler, so check again after applying."
        )
    plugins = evaluate(target.python, "importlib.metadata", _PLUGINS)
    return plugins and (
        f"Probed with vLLM's own scheduler, which a platform plugin ({plugins}) may "
        "replace. If the server logs 'Using custom scheduler class', give that class "
        "to --scheduler-cls."
    )
