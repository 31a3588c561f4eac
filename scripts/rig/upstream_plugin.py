"""The pytest plugin under which upstream's own tests run."""

import gc
import os
import socket
import sys
from typing import Any
from unittest.mock import Mock

import pytest
import zmq

from kvpatch.verify.transport import is_local
from rig import overlay

_refused: set[str] = set()


def _require_local(host: object) -> None:
    name = host.decode() if isinstance(host, bytes) else str(host or "localhost")
    if not is_local(name.strip("[]")):
        _refused.add(f"{os.environ.get('PYTEST_CURRENT_TEST')}: {host}")
        raise OSError(f"tests stay on loopback; refused {host}")


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto"):
        if args[0].family in (socket.AF_INET, socket.AF_INET6):
            _require_local(args[1][0])
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        _require_local(args[0])


def pytest_configure() -> None:
    """Refuse every connection that would leave this machine."""
    sys.addaudithook(_audit)
    connect = zmq.Socket.connect  # ZeroMQ's sockets raise no audit event.

    def connect_locally(self: Any, address: str) -> Any:
        if address.startswith("tcp://"):
            _require_local(address.removeprefix("tcp://").rpartition(":")[0])
        return connect(self, address)

    zmq.Socket.connect = connect_locally  # type: ignore[assignment]


def pytest_report_header() -> str:
    return f"vLLM tree: {os.environ[overlay.TREE_VARIABLE]}"


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    overlay.assert_tree()
    # Upstream frees GPU memory with a full garbage collection after each test.
    for item in items:
        item.add_marker("skip_global_cleanup")
    gc.freeze()  # Some tests collect by themselves; keep the modules out of that.
    # The `dist_init` fixture would let them back in, at a second for each test.
    if parallel_state := sys.modules.get("vllm.distributed.parallel_state"):
        vars(parallel_state)["gc"] = Mock(wraps=gc, unfreeze=Mock())


def pytest_unconfigure() -> None:
    gc.unfreeze()


def pytest_terminal_summary(terminalreporter: Any) -> None:
    for attempt in sorted(_refused):
        terminalreporter.write_line(f"refused a connection: {attempt}")
