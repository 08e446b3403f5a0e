"""Lets a check come before each connect and each send on a socket of the standard library."""

from __future__ import annotations

import functools
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from stallwatch.cpython.patches import replaced


@contextmanager
def checking_sockets(check: Callable[[bool], None]) -> Iterator[None]:
    """`check` is told whether the call connects, and refuses it by raising."""

    def checked(method: Any, connects: bool) -> Any:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            check(connects)
            return method(*args, **kwargs)

        return call

    places: list[tuple[Any, str]] = [(socket.socket, n) for n in ("connect", "send", "sendall")]
    if ssl := sys.modules.get("ssl"):
        places.append((ssl.SSLSocket, "send"))  # which its `sendall` calls
    with ExitStack() as undo:
        for kind, name in places:
            method = checked(getattr(kind, name), name == "connect")
            undo.enter_context(replaced(kind, name, method))
        yield
