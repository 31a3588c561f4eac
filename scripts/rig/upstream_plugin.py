"""The pytest plugin under which upstream's own tests run."""

import ipaddress
import os
import socket
import sys
from typing import Any

import pytest

from rig import overlay


def _is_local(host: object) -> bool:
    name = host.decode() if isinstance(host, bytes) else str(host or "localhost")
    try:
        address = ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return name == "localhost"
    return address.is_loopback or address.is_unspecified


def _refuse_other_hosts(event: str, args: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto"):
        if args[0].family not in (socket.AF_INET, socket.AF_INET6):
            return
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not _is_local(host):
        raise OSError(f"tests stay on loopback; refused {host}")


def pytest_configure() -> None:
    sys.addaudithook(_refuse_other_hosts)


def pytest_report_header() -> str:
    return f"vLLM tree: {os.environ[overlay.TREE_VARIABLE]}"


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    overlay.assert_tree()
    # Upstream frees GPU memory with a full garbage collection after each test.
    for item in items:
        item.add_marker("skip_global_cleanup")
