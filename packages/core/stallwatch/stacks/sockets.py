"""Waits on a socket."""

from __future__ import annotations

from socket import SOCK_DGRAM
from types import FrameType
from typing import Any

from stallwatch.cpython.sockets import RealSocket
from stallwatch.cpython.variables import MISSING, attribute, is_a, local
from stallwatch.stacks.blocks import Block, Reason

# Where files, streams, transports and clients keep the next thing on the way to their socket.
_INNER = (
    "_sock", "_transport", "transport", "_ssl_protocol", "_protocol", "_connection", "buffer",
    "raw", "fd",
)  # fmt: skip


def socket_near(frames: list[FrameType]) -> Any:
    """The socket that these library frames work on, or None."""
    values = (local(f, name) for f in reversed(frames) for name in ("self", "sock", "conn"))
    return next((sock for sock in map(socket_of, values) if sock is not None), None)


def socket_of(value: Any) -> Any:
    for _ in range(6):
        if value is None or is_a(value, RealSocket):
            return value
        inner = (attribute(value, name) for name in _INNER)
        there = (each for each in inner if each is not MISSING and each is not None)
        value = next((each for each in there if type(each) is not property), None)
    return None


def socket_block(sock: Any) -> Block:
    if sock is None:
        return Block(Reason.SOCKET)
    timeout = RealSocket.gettimeout(sock)
    # On a socket that never blocks, whoever polls it keeps the time.
    block = Block(Reason.SOCKET, ... if timeout == 0 else timeout, socket=sock)
    try:
        block.peer = address(RealSocket.getpeername(sock))
    except OSError:  # listening, still connecting, or open to datagrams from anyone
        block.reason = Reason.SELECT if sock.type == SOCK_DGRAM else Reason.CONNECT
    return block


def address(peer: object) -> str | None:
    match peer:
        case (str(host), port, *_):
            return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        case str(path):  # of a Unix socket
            return path or None
    return None
