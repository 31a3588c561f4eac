"""NIXL between two engines on this machine, over loopback."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from kvpatch.files import cached
from rig import bootstrap
from rig.server import HOST, free_port

_VERSION = "1.5.1"


def library() -> Path:
    """Return a folder for `sys.path` that holds NIXL, installing it if need be.

    It stays out of the environment, where upstream's tests would find it.
    """
    import torch

    cuda = (torch.version.cuda or "12").partition(".")[0]
    packages = (f"nixl=={_VERSION}", f"nixl-cu{cuda}=={_VERSION}")

    def install(folder: Path) -> None:
        with bootstrap.step("installing NIXL"):
            pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
            options = ("--quiet", "--no-compile", "--no-deps", f"--target={folder}")
            subprocess.run([*pip, "install", *options, *packages], check=True)

    return cached("nixl", "nixl", packages, install)


def options(engine_id: str) -> dict[str, Any]:
    """Return a Stack's options for one side. Use them at once: they name a port."""
    return {
        "variables": {
            # UCX would listen on every interface.
            "UCX_TLS": "tcp,self",
            "UCX_NET_DEVICES": "lo",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        },
        "kv_transfer_config": {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_both",
            "engine_id": engine_id,
            "kv_buffer_device": "cpu",
            # Or a load that fails would be prefilled here, and look right.
            "kv_load_failure_policy": "fail",
            "kv_connector_extra_config": {
                "backends": ["UCX"],
                "num_threads": 0,
                "kv_lease_duration": 600,
            },
        },
    }
