"""How each kind of wait is ended, without breaking what other steps use."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stallwatch.cpython.sockets import RealSocket
from stallwatch.cpython.variables import type_name
from stallwatch.recovery import children
from stallwatch.stacks.blocks import Block, Reason
from stallwatch.stacks.threads import LOCK, RLOCK
from stallwatch.tracking.steps import Step

Wake = Callable[[], object]


def waker(step: Step, block: Block) -> Wake | None:
    """What would end this wait, if anything may."""
    if block.reason is Reason.IDLE_LOOP:
        return partial(block.subject.call_soon_threadsafe, int)
    if block.reason in (Reason.CHILD, Reason.CHILD_OUTPUT):
        return partial(children.kill_trees, block.pids) if children.may_kill(step, block) else None
    if block.reason is Reason.CONNECT and block.socket and _is_connecting(block.socket):
        return partial(_shut, block.socket)
    if block.reason is not Reason.SOCKET:
        return None
    if block.descriptor is not None:
        return partial(_shut_descriptor, block.descriptor)
    return partial(_shut, block.socket) if block.socket and block.timeout is not ... else None


def _is_connecting(sock: socket.socket) -> bool:
    """One that listens, or takes datagrams, serves others too."""
    with suppress(OSError):
        listens = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return sock.type == socket.SOCK_STREAM and not listens
    return False


def only_waits(block: Block) -> bool:
    """Whether the call takes nothing that would have to be given back."""
    return block.kind in ("sleep", "socket", "subprocess", "stdin", "queue")


def giving_back(block: Block, *, by_signal: bool) -> Wake | None:
    """What leaves a lock free if an exception surfaces at the call that waits for it.

    None if there is no telling whether the thread will hold the lock then.
    """
    lock, is_sure = block.subject, block.timeout is None
    if type_name(lock) == RLOCK:
        return partial(lock.release)  # which fails unless the thread holds it
    if by_signal or (block.reason is Reason.THREAD and is_sure):
        return bool  # a signal ends the wait without the lock, and `join` gives its own back
    return partial(lock.release) if type_name(lock) == LOCK and is_sure else None


def _shut(sock: socket.socket) -> None:
    """Frees a blocked read or write at once, plain or TLS, which closing the socket does not."""
    with suppress(OSError):
        RealSocket.shutdown(sock, socket.SHUT_RDWR)


def _shut_descriptor(descriptor: int) -> None:
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        _shut(copy)
