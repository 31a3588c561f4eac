"""Which scheduler class a deployment runs. A plugin's may copy `schedule()`."""

import argparse
import subprocess
from collections.abc import Sequence

from kvpatch.target import Target

_LIST_PLUGINS = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
from importlib.metadata import entry_points
print("\\n" + ", ".join(sorted(entry_points(group="vllm.platform_plugins").names)))
"""


def in_flags(flags: Sequence[str]) -> str | None:
    """Return the class that these flags of `vllm serve` name."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--scheduler-cls", "--scheduler_cls", nargs="?")
    return parser.parse_known_args(flags)[0].scheduler_cls


def lines(target: Target, scheduler_cls: str | None) -> list[str]:
    """Say which class was probed, unless vLLM's own is the only one in question."""
    if scheduler_cls:
        return [
            (
                f"Probed with {scheduler_cls}. A patch can't mend code that this class "
                "copied from vLLM's scheduler, so check again after applying."
            )
        ]
    listing = subprocess.run([target.python, "-c", _LIST_PLUGINS], capture_output=True)
    if plugins := listing.stdout.decode(errors="replace")[:-1].rpartition("\n")[2]:
        return [
            (
                "Probed with vLLM's own scheduler, which a platform plugin "
                f"({plugins}) may replace. If the server logs 'Using custom scheduler "
                "class', give that class to --scheduler-cls."
            )
        ]
    return []
