"""Waits on a socket."""

from __future__ import annotations

import socket
from contextlib import suppress
from types import FrameType
from typing import Any

from stallwatch.cpython.frames import is_a
from stallwatch.stacks.blocks import Block
from stallwatch.stacks.source import attribute


def socket_near(frames: list[FrameType]) -> socket.socket | None:
    """The socket that these library frames work on."""
    for frame in reversed(frames):
        names = frame.f_locals
        for value in (names.get("self"), names.get("sock"), names.get("conn")):
            if found := socket_of(value):
                return found
    return None


def socket_of(value: Any) -> socket.socket | None:
    """The socket behind a file, a stream or a transport."""
    for _ in range(5):
        if is_a(value, socket.socket):
            return value
        inner = (attribute(value, name) for name in ("_sock", "_transport", "_ssl_protocol", "raw"))
        value = next((each for each in inner if type(each) not in (object, type(None))), None)
        if value is None:
            break
    return None


def socket_block(sock: socket.socket | None, *, http: bool, blocking: bool = True) -> Block:
    kind, verb = ("http", "an HTTP reply") if http else ("socket", "a socket")
    if sock is None:
        return Block(kind, f"waits on {verb}")
    timeout = socket.socket.gettimeout(sock) if blocking else ...
    try:
        peer = socket.socket.getpeername(sock)
    except OSError:  # listening or still connecting; a listening socket is not ours to shut
        return Block(kind, "waits for a connection", timeout, sock)
    name = f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else "a local peer"
    what = f"waits on {verb} {'from' if http else 'to'} {name}"
    return Block(kind, what, timeout, sock, wake=(lambda: shut(sock)) if blocking else None)


def shut(sock: socket.socket) -> None:
    """Frees a blocked read or write at once, plain or TLS, which closing the socket does not."""
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
