"""Lets a check come before each connect and each send on a socket of the standard library."""

from __future__ import annotations

import _socket
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

RealSocket = _socket.socket  # gevent replaces the public classes, and a subclass may override


class _Checked:
    """It checks as the method is looked up, so that a call that hangs has no frame of ours."""

    def __init__(self, kind: Any, name: str, check: Callable[[bool], None]) -> None:
        self.kind, self.name, self._check = kind, name, check
        self.method, self.is_inherited = getattr(kind, name), name not in vars(kind)

    def __get__(self, sock: Any, owner: type | None = None) -> Any:
        if sock is not None:
            self._check(self.name != "connect")
        return self.method.__get__(sock, owner)


@contextmanager
def checking_sockets(check: Callable[[bool], None]) -> Iterator[None]:
    """`check` is told whether the call sends rather than connects, and refuses it by raising."""
    methods = [_Checked(socket.socket, name, check) for name in ("connect", "send", "sendall")]
    if ssl := sys.modules.get("ssl"):
        methods.append(_Checked(ssl.SSLSocket, "send", check))  # which its `sendall` calls
    for each in methods:
        setattr(each.kind, each.name, each)
    yield
    for each in [each for each in methods if vars(each.kind).get(each.name) is each]:
        if each.is_inherited:
            delattr(each.kind, each.name)
        else:
            setattr(each.kind, each.name, each.method)
